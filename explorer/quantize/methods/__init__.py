"""The ways of fitting a weight to a format, a file each. None is part of a file format."""
