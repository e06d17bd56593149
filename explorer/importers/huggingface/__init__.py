"""Hugging Face repositories and folders, without PyTorch."""
