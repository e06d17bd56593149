"""ONNX files. Protobuf goes no further than this package."""
