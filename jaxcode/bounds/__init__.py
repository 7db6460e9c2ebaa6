"""Formulas from numbers to numbers, which know nothing of schemes or data."""
