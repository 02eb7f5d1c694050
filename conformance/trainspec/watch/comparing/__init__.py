"""Finds the first difference between two runs that rounding does not explain."""
