"""Runs a script in a sandbox, and reads the events that the recorders in its processes emit."""
