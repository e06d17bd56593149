"""MXNet's ``-symbol.json`` files, and its operators in terms of ONNX's."""
