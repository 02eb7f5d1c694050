"""The built-in targets, each with its known deviations."""
