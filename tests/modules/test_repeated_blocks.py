"""Tracing one of some alike blocks gives the graph that tracing all of them does."""

import functools

import numpy as np
import pytest

import explorer
from explorer.importers.torch import reader
from tests.modules.support import matching, module_of

X = np.random.default_rng(0).normal(size=(2, 5, 4)).astype("f4")
SIZES = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
MODELS = {
    "Gemma3ForCausalLM": SIZES
    | {"num_hidden_layers": 4, "head_dim": 8, "num_key_value_heads": 1, "sliding_window": 99}
    | {"layer_types": ["sliding_attention", "full_attention", *["sliding_attention"] * 2]},
    "T5EncoderModel": {"vocab_size": 20, "d_model": 8, "d_ff": 8, "d_kv": 4, "num_layers": 4},
}


@pytest.fixture
def repeats(torch, monkeypatch, tmp_path):
    """What each conversion was told not to trace."""
    monkeypatch.setenv("EXPLORER_CACHE", str(tmp_path))
    seen, convert = [], reader.convert
    monkeypatch.setattr(reader, "convert", lambda *given: seen.append(given[-1]) or convert(*given))
    return seen


def outline(ex):
    """What each layer's nodes compute, whatever the names of their tensors."""
    graph = ex._evaluator.graph
    made = {port.tensor: port.name for port in graph.inputs}
    made |= {name: x.tobytes() for name, x in graph.constants.items()}
    made |= {name: name for name in graph.weights}
    for node in graph.nodes:
        recipe = node.op, node.layer, repr(node.attributes), *map(made.get, node.inputs)
        made |= {name: hash((recipe, at)) for at, name in enumerate(node.outputs)}
    nodes = [(node.layer, made[node.outputs[0]]) for node in graph.nodes if node.layer]
    return nodes, graph.inputs, graph.plan


@pytest.mark.parametrize(("name", "count"), [("Gemma3ForCausalLM", 2), ("T5EncoderModel", 2)])
def test_graph_is_that_of_a_whole_trace(repeats, monkeypatch, tmp_path, name, count):
    import transformers

    kind = getattr(transformers, name)
    model, ids = kind(kind.config_class(**MODELS[name])), np.arange(12).reshape(2, 6)
    quick = explorer.load(model, inputs=ids, device="cpu")
    monkeypatch.setenv("EXPLORER_CACHE", str(tmp_path / "other"))
    monkeypatch.setattr(reader, "find_repeats", lambda *_: {})
    whole = explorer.load(model, inputs=ids, device="cpu")
    assert list(map(len, repeats)) == [count, 0]
    assert outline(quick) == outline(whole)
    # The copies share what computes their sizes.
    assert len(quick._evaluator.graph.nodes) < len(whole._evaluator.graph.nodes)


def stack(torch, block, outer=None, **settings):
    """Four blocks with this forward, each of which knows its ``index``."""
    blocks = [
        module_of(
            block, dense=torch.nn.Linear(4, 4), index=at, **{k: v[at] for k, v in settings.items()}
        )
        for at in range(4)
    ]
    for each in blocks:
        each.__class__ = type(blocks[0])

    def in_turn(self, x):
        for each in self.blocks:
            x = each(x)
        return x

    return module_of(outer or in_turn, blocks=torch.nn.ModuleList(blocks))


def test_block_that_reads_its_index_is_traced_though_it_shows_only_at_other_sizes(torch, repeats):
    def block(self, x):
        return self.dense(x).relu() if self.index == 2 and x.shape[1] > 16 else self.dense(x)

    matching(stack(torch, block), X)
    assert repeats == [{}]


def test_block_with_another_constant_is_traced_however_small_the_effect(torch, repeats):
    factors = [torch.tensor(1 + 1e-6 * (at == 2)) for at in range(4)]
    module = stack(torch, lambda self, x: self.dense(x) * self.factor, factor=factors)
    for each in module.blocks:  # As libraries that wrap a forward do.
        each.forward = functools.partial(type(each).forward, each)
    matching(module, X)
    assert repeats == [{"blocks.1": "blocks.0", "blocks.3": "blocks.0"}]


def test_block_with_a_setting_that_shows_only_at_other_sizes_is_traced(torch, repeats):
    module = stack(torch, lambda self, x: self.dense(x[:, : self.most]), most=[50, 50, 9, 50])
    matching(module, X)
    assert repeats == [{"blocks.1": "blocks.0", "blocks.3": "blocks.0"}]


def test_block_that_leaves_a_tensor_behind_is_traced(torch, repeats):
    def block(self, x):
        self.hidden = self.dense(x)
        return self.hidden.relu()

    def outer(self, x):
        for each in self.blocks:
            x = each(x)
        return x + self.blocks[2].hidden

    module = stack(torch, block, outer)
    matching(module, X)
    assert repeats == [{"blocks.1": "blocks.0", "blocks.3": "blocks.0"}]


def test_blocks_that_change_their_arguments_or_share_weights_are_traced(torch, repeats):
    def outer(self, x):
        x = x * 2
        return sum(each(x) for each in self.blocks)

    matching(stack(torch, lambda self, x: self.dense(x.mul_(2)), outer), X)
    tied = stack(torch, lambda self, x: self.dense(x))
    tied.blocks[3].dense.weight = tied.blocks[1].dense.weight
    matching(tied, X)
    assert repeats == [{}, {"blocks.1": "blocks.0", "blocks.2": "blocks.0"}]


def test_module_is_traced_whole_if_the_copies_differ_from_it(torch, repeats):
    def block(self, x):
        calls.append(1)
        return self.dense(x)

    def outer(self, x):
        calls.clear()
        for each in self.blocks:
            x = each(x)
        return x * len(calls)

    calls = []
    matching(stack(torch, block, outer), X)
    assert list(map(len, repeats)) == [3, 0]
