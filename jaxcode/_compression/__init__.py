"""Rows to bytes and back, and search among those bytes."""
