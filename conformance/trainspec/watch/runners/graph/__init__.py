"""Runs the TensorFlow graph that a function builds. It can be inspected, and rerun on the same inputs."""
