"""Self-contained HTML pages. Text from a target is always escaped."""
