"""Weights in GGUF's block types, which are held as the very bytes of a file."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from explorer.devices import CPU, Array, Device
from explorer.devices.base import Blocks, StatsRequest
from explorer.formats.floats import FLOAT32, FloatFormat
from explorer.formats.layout import QuantLayout, Shape
from explorer.formats.quantized import QuantFormat
from explorer.quantize.gguf_grids import Grid, from_rows, row_chunks
from explorer.quantize.scales import Scales
from explorer.quantize.tensor import QuantizedTensor


class _Bits(NamedTuple):
    """Some bits of each code or level. A byte holds those of values that are ``run`` apart."""

    of: str
    lowest: int
    width: int
    run: int


def _codes(lowest: int, width: int, run: int) -> _Bits:
    return _Bits("codes", lowest, width, run)


def _levels(lowest: int, width: int, run: int) -> _Bits:
    return _Bits("levels", lowest, width, run)


# The fields of a super-block, in order. A name is that of a float16.
_NIBBLES = _codes(0, 4, 16)
_SIX_BIT_PAIRS = _Bits("pairs", 0, 8, 1)
_FIELDS: dict[str, tuple[str | _Bits, ...]] = {
    "q8_0": ("scale", _codes(0, 8, 1)),
    "q6_k": (_codes(0, 4, 64), _codes(4, 2, 32), _levels(0, 8, 1), "scale"),
    "q5_1": ("scale", "offset", _codes(4, 1, 1), _NIBBLES),
    "q5_k": ("scale", "offset", _SIX_BIT_PAIRS, _codes(4, 1, 32), _codes(0, 4, 32)),
    "q5_0": ("scale", _codes(4, 1, 1), _NIBBLES),
    "q4_1": ("scale", "offset", _NIBBLES),
    "q4_k": ("scale", "offset", _SIX_BIT_PAIRS, _codes(0, 4, 32)),
    "q4_0": ("scale", _NIBBLES),
    "iq4_nl": ("scale", _NIBBLES),
    "iq4_xs": ("scale", _levels(4, 2, 1), _levels(0, 4, 1), _NIBBLES),
    "q3_k": (_codes(2, 1, 32), _codes(0, 2, 32), _levels(0, 4, 8), _levels(4, 2, 4), "scale"),
}


@dataclass(frozen=True, eq=False)
class GgufTensor(QuantizedTensor):
    """Its ``source`` has a row of bytes for each output channel, padded to whole super-blocks."""

    shape: Shape = ()

    @property
    def nbytes(self) -> int:
        return self.source.nbytes

    @property
    def weight_shape(self) -> Shape:
        return self.shape

    def blocks(self) -> Blocks:
        fmt, (outer, length, inner) = self.layout.format, self.layout.folded(self.shape)
        grid, codes = _read(fmt, self.source.reshape(-1, fmt.super_block_bytes))

        def folded(x: np.ndarray, count: int) -> np.ndarray:
            return x.reshape(outer, inner, -1)[..., :count].swapaxes(1, 2)

        steps, offsets = (folded(x, -(-length // fmt.block)) for x in (grid.steps, grid.offsets))
        codes = folded(codes.astype(np.int8), length)
        return Blocks(
            codes, fmt.element, fmt.block, steps, None, offsets if offsets.any() else None
        )

    def dequantized(
        self,
        device: Device = CPU,
        fmt: FloatFormat = FLOAT32,
        probe: StatsRequest | None = None,
        resident: Array | None = None,
        later: bool = False,
    ) -> Array:
        own = self.layout.format
        length = self.source.shape[1] // own.super_block_bytes * own.super_block
        rows = np.empty((len(self.source), length), np.float32)
        for part in row_chunks(rows):
            grid, codes = _read(own, self.source[part].reshape(-1, own.super_block_bytes))
            rows[part] = grid.values(codes).reshape(-1, length)
        return device.from_float32(device.upload(from_rows(rows, self.layout, self.shape)), fmt)


def packed(weight: QuantizedTensor) -> np.ndarray:
    """Return a weight's bytes, with a row for each output channel."""
    assert isinstance(weight, GgufTensor)
    return weight.source


def unpacked(name: str, layout: QuantLayout, data: np.ndarray, shape: Shape) -> GgufTensor:
    """Take a weight's bytes, or raise ValueError if there are too many or too few."""
    if data.dtype != np.uint8 or data.size != layout.bytes(shape):
        raise ValueError(f"{name} must be {layout.bytes(shape)} bytes of {layout.format}")
    outer, length, inner = layout.folded(shape)
    row = -(-length // layout.format.super_block) * layout.format.super_block_bytes
    return GgufTensor(name, layout, Scales(), data.reshape(outer * inner, row), True, shape)


def written(fmt: QuantFormat, grid: Grid, codes: np.ndarray) -> np.ndarray:
    """Return the bytes of each super-block, from its grid and the elements that it holds."""
    codes = codes.reshape(len(grid.scale), fmt.super_block)
    if table := fmt.element.table:
        codes = np.searchsorted(table, codes)
    values = {"codes": codes.astype(np.int16) + _bias(fmt, "codes")}
    values["levels"] = grid.levels.astype(np.int16) + _bias(fmt, "levels")
    if _SIX_BIT_PAIRS in _FIELDS[fmt.name]:
        values["pairs"] = _joined(values["levels"], -grid.offset_levels.astype(np.int16))

    def fields() -> Iterator[np.ndarray]:
        for field in _FIELDS[fmt.name]:
            if isinstance(field, str):
                yield getattr(grid, field).astype("<f2").view(np.uint8)
            else:
                bits = (values[field.of] >> field.lowest & (1 << field.width) - 1).astype(np.uint8)
                bits = bits.reshape(len(codes), -1, 8 // field.width, field.run) << _shifts(field)
                yield np.bitwise_or.reduce(bits, 2).reshape(len(codes), -1)

    return np.concatenate(list(fields()), 1)


def _read(fmt: QuantFormat, blocks: np.ndarray) -> tuple[Grid, np.ndarray]:
    counts = {"codes": fmt.super_block, "levels": fmt.super_block // fmt.block, "pairs": 12}
    found, start = dict[str, np.ndarray](), 0
    for field in _FIELDS[fmt.name]:
        size = 2 if isinstance(field, str) else counts[field.of] * field.width // 8
        own, start = blocks[:, start : start + size], start + size
        if isinstance(field, str):
            found[field] = own.copy().view("<f2").astype(np.float32)
        else:
            bits = (
                own.reshape(len(own), -1, 1, field.run) >> _shifts(field) & (1 << field.width) - 1
            )
            found[field.of] = found.get(field.of, 0) | bits.reshape(len(own), -1) << field.lowest

    def signed(name: str) -> np.ndarray:
        return (found[name] - np.uint8(_bias(fmt, name))).view(np.int8)

    ones = np.ones((len(blocks), 1), np.int8)
    levels, offset_levels = signed("levels") if "levels" in found else ones, ones
    if "pairs" in found:
        levels, mins = _parted(found["pairs"].astype(np.int16))
        offset_levels = -mins
    table = fmt.element.table
    codes = np.array(table, np.int8)[found["codes"]] if table else signed("codes")
    return Grid(
        found["scale"], levels, found.get("offset", 0 * found["scale"]), offset_levels
    ), codes


def _bias(fmt: QuantFormat, name: str) -> int:
    """What makes a signed value unsigned. Whole bytes are two's complement instead."""
    element = fmt.element if name == "codes" else fmt.scale.levels
    return 0 if not element or element.table or element.bits == 8 else int(-element.lowest)


def _shifts(field: _Bits) -> np.ndarray:
    return np.arange(0, 8, field.width, dtype=np.uint8)[:, None]


def _joined(levels: np.ndarray, mins: np.ndarray) -> np.ndarray:
    """Put 8 levels and 8 minimums of 6 bits in 12 bytes. The last four of each are split."""
    first = [x[:, :4] | x[:, 4:] >> 4 << 6 for x in (levels, mins)]
    return np.concatenate([*first, levels[:, 4:] & 15 | (mins[:, 4:] & 15) << 4], 1)


def _parted(pairs: np.ndarray) -> list[np.ndarray]:
    *first, rest = np.split(pairs, 3, 1)
    lows = rest & 15, rest >> 4
    return [np.hstack([x & 63, low | x >> 6 << 4]) for x, low in zip(first, lows, strict=True)]
