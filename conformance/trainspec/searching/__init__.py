"""`trainspec search`: draws scenarios, holds each to the invariants, and shrinks those that fail."""
