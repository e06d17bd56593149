"""Joining the samples that we prepared into batches, and cutting them to fit a model's inputs."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from explorer.errors import InputError, listing
from explorer.graph.graph import Port
from explorer.importers.data.preprocessing import Features, Prepared, Rows
from explorer.importers.data.tables import plain

_TOKEN_MASK, _PIXEL_MASK = "attention_mask", "pixel_mask"


def stacked(batches: Sequence[Features]) -> list[Prepared]:
    """Join neighbours of one shape. Images with a mask are padded to one, as transformers does."""
    if all(_PIXEL_MASK in batch and batch[_PIXEL_MASK].ndim == 3 for batch in batches):
        size = np.max([batch[_PIXEL_MASK].shape[1:] for batch in batches], axis=0)
        batches = [{name: _padded(x, size) for name, x in batch.items()} for batch in batches]
    return _joined(batches)


def fitted(batches: Sequence[Prepared], ports: Sequence[Port]) -> list[Prepared]:
    """Follow a model's fixed sizes, and spare it the padding that it cannot ignore."""
    parts = [part for batch in batches for part in _fitted(batch, ports)]
    size = ports[0].shape[0] if ports[0].shape else None
    if not isinstance(size, int) or size < 1:
        return parts
    cut = []
    for batch in _joined(parts) if size > 1 else parts:
        count = len(next(iter(batch.values())))
        if count % size:
            raise InputError(
                f"The model's batch size is fixed at {size}, and {count} samples of one shape do "
                f"not fill such batches. Pass a multiple of {size}."
            )
        starts = range(0, count, size)
        cut += [Prepared({n: x[at : at + size] for n, x in batch.items()}) for at in starts]
    return cut


def _joined(batches: Sequence[Features]) -> list[Prepared]:
    runs = itertools.groupby(batches, lambda batch: [x.shape[1:] for x in batch.values()])
    groups = (list(run) for _, run in runs)
    return [Prepared({n: np.concatenate([b[n] for b in each]) for n in each[0]}) for each in groups]


def _padded(x: np.ndarray, size: np.ndarray) -> np.ndarray:
    if x.ndim < 3:
        return x
    return np.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, n) for n in size - x.shape[-2:]])


def _fitted(batch: Prepared, ports: Sequence[Port]) -> Iterator[Prepared]:
    shapes = {port.name: port.shape or () for port in ports}
    first = next(iter(batch))
    shape = shapes.get(first, ports[0].shape or ())
    length = (*shape, None, None)[1]
    if isinstance(batch, Rows):
        yield _columns_as_inputs(batch, ports)
    elif isinstance(length, int) and batch.at_length:
        yield Prepared(batch.at_length(length))
    elif _PIXEL_MASK in batch and batch[_PIXEL_MASK].shape[1:] != tuple(shape[-2:]):
        yield from _masked_images(batch, shapes.get(_PIXEL_MASK))
    elif (mask := batch.get(_TOKEN_MASK)) is None or _TOKEN_MASK in shapes or mask.all():
        yield batch
    else:
        for row, real in enumerate(mask.astype(bool)):
            yield Prepared(
                {
                    n: x[[row]][:, real] if x.shape == mask.shape else x[[row]]
                    for n, x in batch.items()
                }
            )


def _masked_images(batch: Prepared, declared: Sequence[object] | None) -> Iterator[Prepared]:
    """Unpad each image for a model that takes no mask, or one of a fixed size."""
    mask = batch[_PIXEL_MASK]
    fixed = tuple(size for size in (declared or ())[1:] if isinstance(size, int))
    if mask.ndim != 3 or (declared is not None and (len(fixed) < 2 or fixed == mask.shape[1:])):
        yield batch
        return
    singles = []
    for row, real in enumerate(mask.astype(bool)):
        height, width = real.any(1).sum(), real.any(0).sum()
        single = {n: x[[row]][..., :height, :width] for n, x in batch.items() if x.ndim > 2}
        singles.append(single | {_PIXEL_MASK: np.ones((1, *fixed), mask.dtype)})
    yield from _joined(singles)


def _columns_as_inputs(rows: Rows, ports: Sequence[Port]) -> Prepared:
    (x,) = rows.values()
    if len(ports) == 1:
        return Prepared({ports[0].name: _shaped(x, ports[0], rows)})
    positions = {name: at for at, name in enumerate(rows.columns)}
    if lacking := [port.name for port in ports if plain(port.name) not in positions]:
        raise InputError(
            f"The model has {len(ports)} inputs, and {rows.path} has no column named "
            f"{listing(map(repr, lacking))}. Name a column after each, or pass arrays."
        )
    return Prepared({p.name: _shaped(x[:, [positions[plain(p.name)]]], p, rows) for p in ports})


def _shaped(x: np.ndarray, port: Port, rows: Rows) -> np.ndarray:
    """Give each row the input's shape, if there is only one likely way to."""
    sizes = [size for size in (port.shape or ())[1:] if isinstance(size, int)]
    if not port.shape or len(sizes) < len(port.shape) - 1:
        return x
    if len(port.shape) == 1 and x.shape[1] > 1:
        return x
    if (wanted := math.prod(sizes)) != x.shape[1]:
        names = f" ({listing(map(repr, rows.columns), 12)})" if rows.columns else ""
        advice = " A header row can name a column `label` or `id`, which is then no input."
        raise InputError(
            f"{rows.path} has {x.shape[1]} columns of inputs{names}, but the model's "
            f"{port.name!r} takes {wanted}.{advice * (x.shape[1] > wanted)}"
        )
    if sum(size > 1 for size in sizes) > 2:
        raise InputError(
            f"The rows of {rows.path} do not tell in which order they fill the shape "
            f"{tuple(sizes)} of {port.name!r}. Pass an array."
        )
    return x.reshape(len(x), *sizes)
