"""Folders in the compressed-tensors format, which transformers and vLLM load."""
