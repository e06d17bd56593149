"""MXNet's ``.params`` and ``-symbol.json`` files, and its operators in terms of ONNX's."""
