"""The recorder of PyTorch, and so of Lightning, Accelerate and the Hugging Face Trainer."""
