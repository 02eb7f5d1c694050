"""The requirements, each beside its test."""
