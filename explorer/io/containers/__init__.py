"""The general file formats, in which both weights and data come."""
