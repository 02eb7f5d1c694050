"""The recorder of TensorFlow: gradient tapes, and sessions."""
