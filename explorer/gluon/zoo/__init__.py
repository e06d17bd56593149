"""The networks of ``explorer.zoo``."""
