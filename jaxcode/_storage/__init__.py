"""Saving and loading schemes."""
