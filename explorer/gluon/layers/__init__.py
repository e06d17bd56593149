"""Gluon's layers, with its arguments, defaults and parameter names."""
