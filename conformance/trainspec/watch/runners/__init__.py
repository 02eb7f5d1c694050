"""The two ways to run the user's training: a script in its own process, or a function that builds a graph."""
