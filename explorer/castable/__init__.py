"""Our own safetensors file: a graph, its plan, and its weights packed in their formats."""
