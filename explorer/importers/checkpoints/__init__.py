"""Weights without a graph, from any framework, and matching their names with a model's."""
