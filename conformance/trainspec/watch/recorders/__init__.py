"""Runs inside the user's script, and emits what happens as events. It imports no framework before the script."""
