"""Deliberately wrong versions of trainlib, which the suite must catch."""
