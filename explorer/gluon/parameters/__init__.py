"""Parameters: their names, and their values from initializers and checkpoints."""
