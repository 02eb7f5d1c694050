"""Framework-neutral requirements: a scenario in, a trace out."""
