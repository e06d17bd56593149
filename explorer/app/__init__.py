"""Explorer and load, the IPython magic and the command line."""
