"""A checkpoint's float8 weights, which mean nothing without the scales saved beside them."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from explorer.errors import UnsupportedError, listing
from explorer.storage.text_files import read_json_object

# All of these multiply: the "inverse" is that of the factor which quantised the weight.
_SCALES = ("{}_scale", "{}_scale_inv", "scale_{}")
_ACTIVATION_SCALES = ("input_scale", "output_scale", "scale_input")
_USUAL_BLOCK = 128


def widened(
    arrays: Mapping[str, np.ndarray], path: Path
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return the values that float8 weights stand for, in float32, and notes."""
    narrow = [name for name, x in arrays.items() if x.dtype.name.startswith("float8")]
    if not narrow:
        return dict(arrays), []
    # The other floats follow without loss, since a layer has one dtype for weight and bias.
    copies = {id(x): _widened(x) for x in arrays.values()}
    result = {name: copies[id(x)] for name, x in arrays.items()}
    scales: dict[str, list[str]] = {}
    for name in arrays:
        if "scale" in _split(name)[1]:
            scales.setdefault(_split(name)[0], []).append(name)
    applied, dropped = [], []
    for name in narrow:
        owner, leaf = _split(name)
        own = [key for form in _SCALES if (key := owner + form.format(leaf)) in arrays]
        if len(own) == 1:
            result[name] = _scaled(result[name], result[own[0]], own[0], path)
            applied += own
    for owner in dict.fromkeys(_split(name)[0] for name in narrow if name not in applied):
        others = [key for key in scales.get(owner, []) if key not in applied]
        dropped += [key for key in others if _split(key)[1] in _ACTIVATION_SCALES]
        if unknown := [key for key in others if _split(key)[1] not in _ACTIVATION_SCALES]:
            raise _refusal(path, f"it is not known how {listing(unknown)} applies to them")
    notes = [
        f"{path.name} holds {len(narrow)} float8 tensors and {len(applied)} scales for them. They "
        "were loaded as the float32 values that they stand for, so their earlier loss is not in "
        "the drift."
    ]
    if dropped:
        notes.append(f"Scales for activations were not used: {listing(dropped, 2)}.")
    used = {*applied, *dropped}
    return {name: x for name, x in result.items() if name not in used}, notes


def _split(name: str) -> tuple[str, str]:
    owner, dot, leaf = name.rpartition(".")
    return owner + dot, leaf


def _widened(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float32) if "float" in x.dtype.name and x.itemsize < 4 else x


def _scaled(weight: np.ndarray, scale: np.ndarray, name: str, path: Path) -> np.ndarray:
    """Multiply by a scale for the whole tensor, for each output channel, or for each block."""
    if scale.dtype.kind != "f" or not np.isfinite(scale).all():
        raise _refusal(path, f"{name} does not hold finite floats")
    if scale.size == 1:
        scale = scale.reshape(())
    elif scale.shape == weight.shape[:1]:
        scale = scale.reshape(-1, *[1] * (weight.ndim - 1))
    elif scale.ndim != weight.ndim or not scale.size:
        raise _refusal(path, f"{name} has shape {scale.shape} for a weight of {weight.shape}")
    for axis, count in enumerate(scale.shape):
        if count not in (1, length := weight.shape[axis]):
            block = _block_length(length, count, axis, path)
            if block is None:
                raise _refusal(
                    path, f"the blocks of {name} are unclear: {scale.shape} for {weight.shape}"
                )
            scale = scale.take(np.arange(length) // block, axis)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(weight * scale, np.float32)


def _block_length(length: int, count: int, axis: int, path: Path) -> int | None:
    """Return the blocks' length on an axis, or None if a short last block leaves a doubt."""
    config = path.with_name("config.json")
    try:
        settings = read_json_object(config) if config.is_file() else {}
        options = {int(settings["quantization_config"]["weight_block_size"][axis])}
    except (LookupError, TypeError, ValueError):
        options = {_USUAL_BLOCK, 0 if length % count else length // count}
    fitting = [block for block in options if block > 0 and -(-length // block) == count]
    return fitting[0] if len(fitting) == 1 else None


def _refusal(path: Path, why: str) -> UnsupportedError:
    return UnsupportedError(
        f"{path} holds float8 weights, but {why}. Dequantise it with the tool that made it."
    )
