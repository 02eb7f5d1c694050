"""What training should compute, in float64 NumPy. It shares no code with any implementation."""
