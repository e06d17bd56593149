"""The block types of GGUF files, as formats for weights. See also ``quantize.gguf_packing``."""

from dataclasses import replace

import numpy as np

from explorer.formats.elements import Element, integers
from explorer.formats.quantized import QuantFormat, ScaleType

_SUPER_BLOCK = 256
_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_IQ4 = replace(
    integers(4), name="iq4", lowest=-127.0, max=113.0, dtype=np.dtype(np.int8), table=_IQ4_VALUES
)


def _type(
    name: str, element: Element, block: int = 32, levels: Element | None = None
) -> QuantFormat:
    """With ``levels``, a block's scale is such an integer, times a float16 that 256 values share.

    An unsigned element comes with an offset, which is stored like the scale.
    """
    rule = f"{levels.name} times float16" if levels else "float16"
    rule += ", with an offset," * element.is_unsigned
    scale = ScaleType(
        name=name,
        rule=f"{rule} with the least squared error",
        dtype=np.dtype(np.float16),
        is_searched=True,
        levels=levels,
    )
    return QuantFormat(
        name, element, "block", block, scale, super_block=_SUPER_BLOCK if levels else block
    )


def _unsigned(bits: int) -> Element:
    return integers(bits, signed=False)


GGUF_TYPES = {
    fmt.name: fmt
    for fmt in (
        _type("q8_0", replace(integers(8), lowest=-127.0)),  # Some kernels negate its codes.
        _type("q6_k", integers(6), 16, integers(8)),
        _type("q5_1", _unsigned(5)),
        _type("q5_k", _unsigned(5), 32, _unsigned(6)),
        _type("q5_0", integers(5)),
        _type("q4_1", _unsigned(4)),
        _type("q4_k", _unsigned(4), 32, _unsigned(6)),
        _type("q4_0", integers(4)),
        _type("iq4_nl", _IQ4),
        _type("iq4_xs", _IQ4, 32, integers(6)),
        _type("q3_k", integers(3), 16, integers(6)),
    )
}
