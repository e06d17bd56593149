"""A Result's layers as rows of plain values, for a DataFrame, a CSV file and the report."""

import csv
import io
from collections.abc import Mapping
from typing import Any

from explorer.analysis.diagnostics.layer_result import LayerResult
from explorer.errors import UnsupportedError
from explorer.storage.destinations import Kind, starting_with

_FIGURES = ("bytes", "output_bytes", "drift", "inherited", "own", "absmax", "headroom")
_COUNTS = ("overflows", "clipped", "nans")
COLUMNS = ("layer", "kind", "dtype", "weights", "inputs", "shape", *_FIGURES, *_COUNTS, "refined")
_HEADER = f"\ufeff{','.join(COLUMNS[:-1])}".encode()
LAYER_TABLE = Kind("an earlier table of layers", starting_with(_HEADER))
_FORMULA_STARTS = tuple("=+-@")


def rows_of(layers: Mapping[str, LayerResult]) -> list[list[Any]]:
    return [
        [
            path,
            layer.kind,
            *(
                str(getattr(layer.precision, field) or "")
                for field in ("dtype", "weights", "inputs")
            ),
            "×".join(map(str, layer.shape)),
            *(getattr(layer, name) for name in (*_FIGURES, *_COUNTS)),
            " ".join(layer.refined),
        ]
        for path, layer in layers.items()
    ]


def as_dataframe(layers: Mapping[str, LayerResult]) -> Any:
    try:
        import pandas
    except ImportError as error:
        raise UnsupportedError("A DataFrame needs pandas: pip install pandas.") from error
    return pandas.DataFrame(rows_of(layers), columns=COLUMNS).set_index("layer")


def as_csv(layers: Mapping[str, LayerResult]) -> str:
    stream = io.StringIO()
    csv.writer(stream).writerows([COLUMNS, *(map(_as_text, row) for row in rows_of(layers))])
    return stream.getvalue()


def _as_text(cell: object) -> object:
    """Put an apostrophe before a name like ``=1+1``, which a spreadsheet would run."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS)
    return f"'{cell}" if is_formula else cell
