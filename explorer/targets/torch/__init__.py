"""Putting a plan on a PyTorch module, which then runs it eagerly."""
