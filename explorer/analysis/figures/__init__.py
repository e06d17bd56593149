"""What a run measures: drift, metrics, each layer's own error, and memory."""
