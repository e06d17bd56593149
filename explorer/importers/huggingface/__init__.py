"""Hugging Face models: their repositories, processors and modules. Only ``modules`` needs torch."""
