"""Encoding rows, the risk, and one file per solver."""
