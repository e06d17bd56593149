"""``explorer.load``: opening a model of any kind, together with its data."""
