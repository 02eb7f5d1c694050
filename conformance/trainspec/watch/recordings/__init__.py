"""The file that `record` writes and `compare` reads."""
