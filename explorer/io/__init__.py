"""A module for each file format, and the user's input data."""
