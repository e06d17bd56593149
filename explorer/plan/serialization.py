"""A plan's content as JSON that a person can read, compare and edit."""

import json
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from explorer.errors import CorruptFileError, PlanError, did_you_mean
from explorer.formats.presets import find_quant_format, unknown_format
from explorer.plan.calibration import METHODS, Calibration, Ranges, Refinement
from explorer.plan.precision import Precision, keeps_dtype, narrow_fields
from explorer.storage.files import PathLike, read_bytes

LARGEST_FILE = 2**24  # Bytes: about 100,000 layers with their ranges.
DEEPEST = 16  # Lists and objects within each other. A plan needs four.
_TOO_LARGE = f"is over {LARGEST_FILE >> 20} MiB, which is the limit for a plan's file."
_FORMAT = "precision-explorer-plan"
_VERSION = 2
SETTINGS = "target", "kv_cache"
_KEYS = (
    "format",
    "version",
    *SETTINGS,
    "layers",
    "upcasts",
    "formats",
    "calibration",
    "refinement",
)


def to_document(
    layers: Mapping[str, Precision],
    upcasts: Collection[str],
    calibration: Calibration,
    settings: Mapping[str, str | None],
) -> dict[str, Any]:
    used = {fmt.name: fmt for each in layers.values() for fmt in narrow_fields(each).values()}
    refinement = calibration.refinement
    optional = {
        "upcasts": sorted(upcasts),
        "formats": {name: used[name].rules for name in sorted(used)},
        "calibration": calibration != Calibration(refinement=refinement)
        and {
            "percentile": calibration.percentile,
            "fingerprint": calibration.fingerprint,
            "ranges": dict(calibration.ranges),
            **({"outputs": dict(calibration.outputs)} if calibration.outputs else {}),
        },
        "refinement": refinement.methods
        and {"methods": list(refinement.methods), "fingerprint": refinement.source},
    }
    return {
        "format": _FORMAT,
        "version": _VERSION,
        **{key: value for key, value in settings.items() if value},
        "layers": {path: _entry(precision) for path, precision in layers.items()},
        **{key: value for key, value in optional.items() if value},
    }


def from_document(document: Any, source: str) -> tuple[dict[str, Any], list[str], Calibration]:
    """Check a parsed plan, and return its layers, upcasts and calibration."""
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise CorruptFileError(f'{source} is not a plan: it lacks "format": "{_FORMAT}".')
    if type(document.get("version")) is not int or document["version"] < 1:
        raise CorruptFileError(f'{source} needs "version": {_VERSION}, as a number.')
    if document["version"] > _VERSION:
        raise CorruptFileError(
            f"{source} is a plan of version {document.get('version')!r}, and this release reads "
            f"versions up to {_VERSION}. Upgrade precision-explorer."
        )
    _check_keys(document, _KEYS, source)
    layers, upcasts = document.get("layers"), document.get("upcasts", [])
    if not isinstance(layers, dict):
        raise CorruptFileError(f'{source} needs "layers", a map from layer path to dtype.')
    if not isinstance(upcasts, list) or not all(isinstance(path, str) for path in upcasts):
        raise CorruptFileError(f'"upcasts" in {source} must be a list of layer paths.')
    if not isinstance(document.get("target"), str | None):
        raise CorruptFileError(f'"target" in {source} must be a name, such as "onnxruntime".')
    _check_rules(document.get("formats", {}), document["version"], source)
    if document["version"] == 1:
        layers = {path: _upgraded(entry) for path, entry in layers.items()}
    calibration = _calibration(document.get("calibration", {}), source)
    refinement = _refinement(document.get("refinement", {}), source)
    return layers, upcasts, replace(calibration, refinement=refinement)


def weights_of_version_1(name: Any) -> Any:
    """Return today's name of a format for weights. In version 1, int4 had absmax scales."""
    if isinstance(name, str) and (fmt := find_quant_format(name)):
        return re.sub(r"^int4(?=$|_g)", "int4_absmax", fmt.name)
    return name


def _upgraded(entry: Any) -> Any:
    if not isinstance(entry, dict):
        return weights_of_version_1(entry)
    return {
        k: weights_of_version_1(x) if k in ("dtype", "weights") else x for k, x in entry.items()
    }


def to_text(document: dict[str, Any]) -> str:
    """Format a plan as JSON with one line for each layer, so that its diffs are short."""

    def lines(value: Any, indent: str, key: str = "", parent: str = "") -> str:
        is_entry = parent in ("layers", "ranges", "outputs") and len(indent) > 2
        if not isinstance(value, dict) or not value or is_entry:
            return json.dumps(value)
        inner = indent + "  "
        items = (f"{inner}{json.dumps(k)}: {lines(v, inner, k, key)}" for k, v in value.items())
        return "{\n" + ",\n".join(items) + f"\n{indent}}}"

    return lines(document, "") + "\n"


def to_file(document: dict[str, Any]) -> bytes:
    content = to_text(document).encode()
    if len(content) > LARGEST_FILE:
        raise PlanError(f"The plan {_TOO_LARGE} Name containers or globs in place of layers.")
    return content


def from_file(path: PathLike) -> Any:
    content = read_bytes(path, LARGEST_FILE + 1)
    if len(content) > LARGEST_FILE:
        raise CorruptFileError(f"{path} {_TOO_LARGE}")
    too_deep = CorruptFileError(f"{path} is not a plan: it nests more than {DEEPEST} levels deep.")
    try:
        document = json.loads(content, object_pairs_hook=_refuse_repeats)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise CorruptFileError(f"{path} is not a plan in JSON: {error}.") from error
    level = [document]
    for _ in range(DEEPEST + 1):
        nests = [each for each in level if isinstance(each, dict | list)]
        level = [x for each in nests for x in (each.values() if isinstance(each, dict) else each)]
    if nests:
        raise too_deep
    return document


def is_plan(path: PathLike) -> bool:
    document = from_file(path)
    return isinstance(document, dict) and document.get("format") == _FORMAT


def _entry(precision: Precision) -> object:
    narrow = {field: fmt.name for field, fmt in narrow_fields(precision).items()}
    if keeps_dtype(precision):
        return narrow
    return {"dtype": precision.dtype.name, **narrow} if narrow else precision.dtype.name


def _check_keys(given: dict[str, Any], known: tuple[str, ...], source: str) -> None:
    if unknown := given.keys() - set(known):
        key = min(unknown)
        raise CorruptFileError(f"{source} has the unknown key {key!r}.{did_you_mean(key, known)}")


def _check_rules(formats: Any, version: int, source: str) -> None:
    """Refuse a plan whose recorded format rules are not those of this release."""
    if not isinstance(formats, dict):
        raise CorruptFileError(f'"formats" in {source} must map each format to its rules.')
    for name, rules in formats.items():
        if (fmt := find_quant_format(weights_of_version_1(name) if version == 1 else name)) is None:
            raise PlanError(f'"formats" in {source}: {unknown_format(name, dtypes=False)}')
        if rules != fmt.rules:
            raise PlanError(
                f"{source} gives {name} the rules {rules}, but this release has only "
                f'{fmt.rules}. Remove it from "formats" to accept those.'
            )


def _calibration(given: Any, source: str) -> Calibration:
    where = f'"calibration" in {source}'
    if not isinstance(given, dict):
        raise CorruptFileError(f'{where} must be a map, such as {{"percentile": 99.9}}.')
    _check_keys(given, ("percentile", "fingerprint", "ranges", "outputs"), where)
    if not isinstance(fingerprint := given.get("fingerprint", ""), str):
        raise CorruptFileError(f"{where} needs a fingerprint as text.")
    ranges, outputs = (_ranges(given.get(key, {}), where) for key in ("ranges", "outputs"))
    return Calibration(given.get("percentile", 100), fingerprint, ranges, outputs=outputs)


def _ranges(given: Any, where: str) -> Ranges:
    if not isinstance(given, dict) or not all(
        isinstance(each, list) and all(map(_is_range, each)) for each in given.values()
    ):
        raise CorruptFileError(f"{where} needs for each layer a list of ranges.")
    return {
        path: tuple(tuple(x) if isinstance(x, list) else x for x in each)
        for path, each in given.items()
    }


def _refinement(given: Any, source: str) -> Refinement:
    where = f'"refinement" in {source}'
    if isinstance(given, dict):
        _check_keys(given, ("methods", "fingerprint"), where)
        methods, fingerprint = given.get("methods", []), given.get("fingerprint", "")
        is_list = isinstance(methods, list) and all(each in METHODS for each in methods)
        if is_list and isinstance(fingerprint, str):
            return Refinement(tuple(each for each in METHODS if each in methods), fingerprint)
    raise CorruptFileError(f'{where} must be like {{"methods": {json.dumps(METHODS)}}}.')


def _is_range(value: Any) -> bool:
    if isinstance(value, list) and len(value) == 2 and type(value[0]) in (int, float):
        return _is_magnitude(-value[0]) and _is_magnitude(value[1])
    return value is None or _is_magnitude(value)


def _is_magnitude(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value <= math.ldexp(1, 128)


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{key!r} is given {count} times")
    return dict(pairs)
