"""Converting a PyTorch module to a graph. Importing anything in here imports torch."""
