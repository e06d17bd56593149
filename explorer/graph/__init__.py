"""The one graph that importers produce, and the executor, memory model and exporters read."""
