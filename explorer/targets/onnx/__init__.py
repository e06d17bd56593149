"""Writing a Graph under a plan as an ONNX file."""
