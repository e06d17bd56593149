"""PyTorch modules: opening one, and applying a plan to it."""
