"""Keeps a watched script from the user's files, and ends all that it starts."""
