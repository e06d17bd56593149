"""How many axes a file's tensors have, for the few operators whose meaning depends on it."""

import functools

import onnx


class Ranks:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._known = {tensor.name: len(tensor.dims) for tensor in model.graph.initializer}

    def of(self, name: str) -> int | None:
        return self._known[name] if name in self._known else self._inferred.get(name)

    def note(self, name: str, rank: int) -> None:
        self._known[name] = rank

    def pass_on(self, source: str, target: str) -> None:
        if source in self._known:
            self._known[target] = self._known[source]

    @functools.cached_property
    def _inferred(self) -> dict[str, int]:
        """What the file declares, and what ONNX infers as far as it knows the operators."""
        try:
            graph = onnx.shape_inference.infer_shapes(self._model).graph
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            graph = self._model.graph
        return {
            value.name: len(value.type.tensor_type.shape.dim)
            for value in (*graph.input, *graph.value_info, *graph.output)
            if value.type.tensor_type.HasField("shape")
        }
