"""Models of transformers and sentence-transformers, as kinds of PyTorch module."""
