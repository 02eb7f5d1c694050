"""Checks of the user's own training: a runner collects events, and rules and one comparer judge them."""
