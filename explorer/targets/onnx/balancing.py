"""Where an export leaves out a balanced product's factors, or folds them into its neighbours."""

from collections.abc import Mapping

from explorer.formats.balance import Balance
from explorer.formats.floats import FLOAT32
from explorer.graph.graph import Node
from explorer.graph.operands import Place
from explorer.graph.weight_uses import readers_of, uses_of
from explorer.runtime.compiled_plan import CompiledPlan

# Scaling a channel of their input by a positive number scales that channel of their output.
_HOMOGENEOUS = ("Relu", "LeakyRelu", "Identity", "Reshape", "Flatten")
_POOLS = ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
_NORMS_OF_LAST_AXIS = ("LayerNormalization", "RMSNormalization")
_NORMS_OF_CHANNELS = ("BatchNormalization", "InstanceNormalization", "GroupNormalization")

Divided = dict[Place, Balance]  # Parameters, each with the factors along its own axis.


class Balancing:
    """Both apply in float32 alone, where they change no more than last bits."""

    def __init__(self, compiled: CompiledPlan, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._compiled, self._graph, self._shapes = compiled, compiled.graph, shapes
        self.cancelled: set[Place] = set()  # Operands that stay scaled on their way into a product.
        self.folded: set[Place] = set()  # Activations that arrive divided by their factors.
        self.divided: Divided = {}  # The parameters that see to that.
        if not compiled.fits:
            return
        self._readers = readers_of(self._graph)
        self._in_kernels = {  # A convolution's kernel sees to its readers' factors itself.
            each
            for index, kernel in compiled.kernels.items()
            if self._graph.nodes[index].op in ("Conv", "Add")
            for each in (kernel.chain.nodes if kernel.chain else [index])
        }
        self._products = {x.node: x for each in uses_of(self._graph).readers.values() for x in each}
        for use in self._products.values():
            operands = use.read_at, (use.node, use.slot or 0)
            own, data = map(self._balance, operands)
            nodes = use.read_at[0], use.node
            if own and data and own.content == data.content and all(map(self._is_float32, nodes)):
                self.cancelled.update(operands)
        for name in dict.fromkeys(name for name, _ in uses_of(self._graph).readers):
            places = self._readers[name]
            balances = {place and self._balance(place) for place in places}
            balance = balances.pop() if len(balances) == 1 and name in shapes else None
            if balance and all(place and self._is_float32(place[0]) for place in places):
                rank = len(shapes[name])
                if divided := self._fold(name, balance, max(balance.axis, -rank) % rank - rank):
                    self.divided |= divided
                    self.folded.update(filter(None, places))

    def _balance(self, place: Place) -> Balance | None:
        layout = self._compiled.steps[place[0]].narrows.get(place[1])
        return layout.balance if layout else None

    def _is_float32(self, index: int) -> bool:
        step = self._compiled.steps[index]
        return {*step.writes} <= {FLOAT32, None}

    def _fold(self, name: str, balance: Balance, axis: int) -> Divided | None:
        """Find the parameters that divide a tensor along an axis, which counts from the end."""
        index = self._graph.producers.get(name)
        if index is None or name not in self._shapes or not self._is_float32(index):
            return None
        node, shape = self._graph.nodes[index], self._shapes[name]
        if node.within or len(node.outputs) > 1 or index in self._in_kernels:
            return None

        def before(slot: int) -> Divided | None:
            source = node.inputs[slot]
            is_like = self._shapes.get(source, ())[axis:] == shape[axis:] or node.op in _POOLS
            is_private = len(self._readers[source]) == 1
            return self._fold(source, balance, axis) if is_like and is_private else None

        def vectors(*slots: int, along: int = -1) -> Divided | None:
            names = {slot: node.inputs[slot] for slot in slots if any(node.inputs[slot : slot + 1])}
            size = balance.factors.size
            for x in map(self._graph.stored.get, names.values()):
                if x is None or x.ndim < -along or not x.size == x.shape[along] == size:
                    return None
            return {(index, slot): Balance(balance.content, along) for slot in names}

        is_channels = axis == 1 - len(shape)
        if node.op in _HOMOGENEOUS or (node.op in _POOLS and is_channels):
            return before(0)
        if node.op in (_NORMS_OF_LAST_AXIS * (axis == -1) + _NORMS_OF_CHANNELS * is_channels):
            return None if node.attributes.get("unit_scale") else vectors(1, 2)
        if node.op == "Mul":
            return vectors(0, along=axis) or vectors(1, along=axis) or before(1) or before(0)
        if node.op == "Add":
            for slot in (0, 1):
                if (own := vectors(slot, along=axis)) and (rest := before(1 - slot)):
                    return own | rest
            return None
        weight, bias = self._weight(index, node, balance, axis, is_channels), vectors(2)
        return None if weight is None or bias is None else weight | bias

    def _weight(
        self, index: int, node: Node, balance: Balance, axis: int, is_channels: bool
    ) -> Divided | None:
        """Divide a product's output channels: in its weight, or in a narrow one's scales."""
        use = self._products.get(index)
        if use is None or use.read_at[0] != index or node.op == "ConvTranspose":
            return None
        layout = self._compiled.steps[index].narrows.get(use.read_at[1])
        is_along = is_channels if node.op == "Conv" else use.output_axis == axis == -1
        if not is_along or (layout and (layout.is_whole or layout.format.scale.dtype.itemsize < 2)):
            return None
        return {use.read_at: Balance(balance.content, int(use.summed_first))}
