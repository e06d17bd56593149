"""ONNX Runtime's own operators, each spelled out in the engine's as one layer."""

from explorer.importers.onnx.contrib import attention, blocks, fused, integers  # noqa: F401
from explorer.importers.onnx.contrib.expansion import EXPANSIONS, Expander, misfit

__all__ = ["EXPANSIONS", "Expander", "misfit"]
