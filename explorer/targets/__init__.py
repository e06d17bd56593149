"""Where a plan goes: what each runtime accepts, and the writer of its files."""
