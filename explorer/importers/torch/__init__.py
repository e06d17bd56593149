"""PyTorch modules and Hugging Face models. Importing anything in here imports torch."""
