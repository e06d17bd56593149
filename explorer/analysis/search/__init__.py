"""Finding the smallest plan within a budget of error, or the best within a budget of bytes."""
