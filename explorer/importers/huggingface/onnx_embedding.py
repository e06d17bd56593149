"""Giving the ONNX file of a sentence-transformers encoder the output ``sentence_embedding``."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from explorer.errors import ModelError
from explorer.graph.graph import Shape
from explorer.importers.checkpoints.reader import read_checkpoint
from explorer.importers.huggingface import sentence_files
from explorer.importers.huggingface.sentence_files import EMBEDDING, TOKENS, unfollowed
from explorer.importers.onnx.appending import Layer
from explorer.storage.text_files import read_json_object

_MASK = "attention_mask"
# `counts` is 1 for a real token, and `places` numbers those from 1. Both are (batch, length, 1).
_PLACES = """
    zero = Constant<value_int = 0>() one = Constant<value_int = 1>()
    length = Constant<value_ints = [1]>() last = Constant<value_ints = [2]>()
    flags = Cast<to = 9>(mask) real = Unsqueeze(flags, last) counts = Cast<to = 7>(real)
    running = CumSum(counts, one) places = Mul(running, counts)
"""
_MEAN = """
    {0}_sum = ReduceSum({1}, length) {0}_count = Max({0}_sum, one) {0}_n = Cast<to = 1>({0}_count)
    {0}_total = {2}({0}_n) {0}_each = Cast<to = 1>({1}) {0}_share = Div({0}_each, {0}_total)
    {0}_like = CastLike({0}_share, x) {0}_parts = Mul(x, {0}_like)
    {0} = ReduceSum<keepdims = 0>({0}_parts, length)
"""
_TOKEN = """
    {0}_at = ArgMax<axis = 1, keepdims = 0>({1}) {0} = GatherND<batch_dims = 1>(x, {0}_at)
"""
_POOLINGS = {
    "cls": _TOKEN.format("cls", "counts"),
    "lasttoken": _TOKEN.format("lasttoken", "places"),
    "mean": _MEAN.format("mean", "counts", "Identity"),
    "mean_sqrt_len_tokens": _MEAN.format("mean_sqrt_len_tokens", "counts", "Sqrt"),
    "weightedmean": _MEAN.format("weightedmean", "places", "Identity"),
    # A real token stands in for the padding, so no constant can leave a format's range.
    "max": _TOKEN.format("first", "counts")
    + """filler = Unsqueeze(first, length) filled = Where(real, x, filler)
    max = ReduceMax<keepdims = 0>(filled, length)""",
}
_ACTIVATIONS = {name: name for name in ("Identity", "Tanh", "Sigmoid")}
_ACTIVATIONS |= {"ReLU": "Relu", "GELU": "Gelu"}


def embedding_layers(folder: Path, shapes: Mapping[str, Shape | None]) -> list[Layer]:
    """Return what follows the encoder in ``folder``, or nothing if the file is not that encoder.

    ``shapes`` are those of the file's inputs and outputs.
    """
    names = (TOKENS, "last_hidden_state", "output_0")
    source = next((n for n in names if n in shapes and len(shapes[n] or "any") == 3), None)
    modules = sentence_files.modules_in(folder / sentence_files.MODULES)[1:]
    if source is None or EMBEDDING in shapes or all(kind != "Pooling" for kind, _ in modules):
        return []
    if _MASK not in shapes:
        raise unfollowed(f"Its ONNX file takes no {_MASK}", in_onnx=True)
    steps = [
        (kind.lower(), *step) for kind, place in modules for step in _steps(kind, folder, place)
    ]
    if isinstance(size := sentence_files.model_settings(folder).get("truncate_dim"), int):
        bounds = f"a = Constant<value_ints = [0]>() b = Constant<value_ints = [{size}]>()"
        steps.append(
            ("cut", f"{bounds} c = Constant<value_ints = [1]>() y = Slice(x, a, b, c)", {})
        )
    layers, counts = [], Counter[str]()
    for number, (name, body, weights) in enumerate(steps, 1):
        path = f"{EMBEDDING}.{name}_{counts[name]}" if counts[name] else f"{EMBEDDING}.{name}"
        output = EMBEDDING if number == len(steps) else f"{path}%"
        layers.append(Layer(path, body, {"x": source, "mask": _MASK}, output, weights))
        source, counts[name] = output, counts[name] + 1
    return layers


def _steps(kind: str, folder: Path, place: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield a module's nodes and weights, unless it does nothing in inference."""
    file = folder / place / "config.json"
    config = read_json_object(file) if kind in ("Pooling", "Dense") or file.is_file() else {}
    if {config.get(f"module_{end}_name") or EMBEDDING for end in ("input", "output")} != {
        EMBEDDING
    }:
        raise unfollowed(f"Its {kind} module works on another feature", in_onnx=True)
    if kind == "Pooling":
        if not config.get("include_prompt", True) and sentence_files.default_prompt(folder):
            raise unfollowed("Its pooling leaves out the prompt", in_onnx=True)
        modes = sentence_files.pooling_modes(config)
        parts = "".join(_POOLINGS[mode] for mode in dict.fromkeys(modes))
        joined = "Concat<axis = 1>" if len(modes) > 1 else "Identity"
        yield f"{_PLACES} {parts} y = {joined}({', '.join(modes)})", {}
    elif kind == "Normalize":
        yield "y = LpNormalization<p = 2>(x)", {}
    elif kind == "LayerNorm":
        yield "y = LayerNormalization(x, weight, bias)", _weights(file.parent, "norm", bias=True)
    elif kind == "Dense":
        path = str(config.get("activation_function", "torch.nn.Tanh"))
        activation = path.startswith("torch.nn.") and _ACTIVATIONS.get(path.rpartition(".")[2])
        if not activation or config.get("use_residual"):
            has = "a residual" if activation else f"the activation {path}"
            raise unfollowed(f"Its Dense module has {has}", in_onnx=True)
        weights = _weights(file.parent, "linear", bias=config.get("bias", True))
        bias = ", bias" * (len(weights) > 1)
        yield f"z = Gemm<transB = 1>(x, weight{bias}) y = {activation}(z)", weights
    elif kind != "Dropout":
        raise unfollowed(f"Its module {kind} is not supported", in_onnx=True)


def _weights(folder: Path, child: str, *, bias: bool) -> Mapping[str, Any]:
    saved, names = read_checkpoint(folder), {f"{child}.weight", *[f"{child}.bias"] * bool(bias)}
    if saved.arrays.keys() != names:
        raise ModelError(f"{saved.path} must hold just {' and '.join(sorted(names))}.")
    return saved.arrays
