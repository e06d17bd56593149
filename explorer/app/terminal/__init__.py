"""What the ``explorer`` command does."""
