"""Files: reading them, replacing them safely, mapping weights, and the general containers."""
