"""The recorder of Keras 3, on any backend."""
