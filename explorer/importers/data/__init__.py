"""The user's inputs and labels: reading them, preparing them, and binding them to a model."""
