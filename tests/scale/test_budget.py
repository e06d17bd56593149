"""A short cache, or a device that runs out of memory, costs time and changes nothing else."""

import gc
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest

import explorer
from explorer.devices.cpu import memory as host_memory
from explorer.runtime import cache
from explorer.runtime.executor import Executor
from explorer.runtime.shared_budget import SharedBudget
from tests.scale.support import batches_of, figures, residual_network
from tests.support import f32, node, onnx_model

CHANGES = [("*", "float16"), ("block1", "int4"), ("*", "bfloat16"), ("block2", "float64")]


@pytest.fixture(autouse=True)
def _no_allowance_for_small_models(monkeypatch):
    monkeypatch.setattr(cache, "_LEAST_ALLOWANCE", 0)


@pytest.fixture
def network(tmp_path, rng, device):
    """Return a function that loads the same model and data each time, as a 16-bit export."""

    def make(blocks=4, width=16, samples=6, count=2):
        nodes, weights = residual_network(rng, blocks, width)
        batches = batches_of(rng, count, samples, width)
        onnx.save(onnx_model(nodes, batches[0], weights), tmp_path / "m.onnx")
        ex = explorer.load(tmp_path / "m.onnx", inputs=batches[:1], device="cpu")
        ex.set("*", "bfloat16")
        path = ex.export(tmp_path / "m.safetensors")
        return lambda budget: explorer.load(path, inputs=batches, device=device, cache_bytes=budget)

    return make


def history(ex, changes=CHANGES):
    found = []
    for pattern, name in changes:
        ex.set(pattern, name)
        found.append(figures(ex.run()))
    return found


def test_every_budget_gives_the_same_bits(network):
    load = network(blocks=3)
    ample = load(None)
    want = history(ample), ample.sensitivity("int8"), ample.sensitivity("int8", exact=True)
    for budget in (0, 8000):
        ex = load(budget)
        assert (history(ex), ex.sensitivity("int8"), ex.sensitivity("int8", exact=True)) == want
        assert ex._evaluator.engine.worker.cache.bytes <= budget


def test_a_short_cache_restarts_near_the_change_in_every_batch(network, monkeypatch):
    """Here it holds a tenth of what the reference and one plan compute."""
    blocks, count = 32, 3
    ex = network(blocks, samples=64, count=count)(2 * 3 * blocks * count * 64 * 16 * 4 // 10)
    ex.set("*", "float16")
    ex.run()
    calls, run_node = [], Executor.run_node
    monkeypatch.setattr(Executor, "run_node", lambda *a, **k: calls.append(1) or run_node(*a, **k))
    for block in (30, 20, 10):
        calls.clear()
        ex.set(f"block{block}.dense", "float32")
        ex.run()
        assert len(calls) <= 2 * count * (3 * (blocks - block + blocks // 4) + 1)


def test_16_bit_weights_are_not_all_held_in_float32(tmp_path, rng):
    nodes, weights = residual_network(rng, blocks=24, width=128)
    weights = {name: w.astype(ml_dtypes.bfloat16) for name, w in weights.items()}
    batch = {"x": rng.normal(size=(2, 128)).astype(ml_dtypes.bfloat16)}
    onnx.save(onnx_model(nodes, batch, weights), path := tmp_path / "m.onnx")

    def held_in_arrays(budget):
        tracemalloc.start()
        try:
            ex = explorer.load(path, inputs=batch, device="cpu", cache_bytes=budget)
            history(ex, CHANGES[:2])
            arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
            return sum(
                each.size for each in tracemalloc.take_snapshot().filter_traces([arrays]).traces
            )
        finally:
            tracemalloc.stop()

    history(
        explorer.load(path, inputs=batch, device="cpu"), CHANGES[:2]
    )  # Kernels load slowly if traced.
    size = sum(w.nbytes for w in weights.values())
    assert held_in_arrays(0) <= 1.2 * size  # Beside the weights, which protobuf allocated.
    assert held_in_arrays(None) >= 4 * size


def test_validation_data_shares_the_budget_and_leaves_with_the_search(network, rng):
    ex = network()(20_000)
    whole = ex._evaluator.engine.worker.cache
    ex.search(max_drift=0.02, validate=batches_of(rng, 6))
    assert whole.bytes <= 20_000
    gc.collect()
    history(ex, CHANGES[:1])
    assert {section for section, _, _ in whole._activations._arrays} == {
        ex._evaluator._cache.number
    }


def test_running_out_of_memory_retries_with_less_and_then_says_what_to_reduce(network, monkeypatch):
    load, run_node, failures = network(), Executor.run_node, []

    def failing(self, compiled, index, *given, **options):
        if index == 7 and failures and failures.pop():
            raise MemoryError("Unable to allocate 9 GiB")
        return run_node(self, compiled, index, *given, **options)

    want, ex = history(load(None)), load(10**6)
    monkeypatch.setattr(Executor, "run_node", failing)
    failures += [True] * 9
    ex.set(*CHANGES[0])
    with pytest.raises(explorer.ExplorerError, match=r"out of memory.*9 GiB.*smaller batches"):
        ex.run()
    assert ex._evaluator.engine.worker.cache.budget == 10**6
    failures[:] = [True, True, False, False]  # In the second batch.
    assert history(ex) == want
    assert not failures


def test_a_full_gpu_sheds_the_cache_and_then_the_weights(network, backend):
    if backend.name != "gpu":
        pytest.skip("only a GPU's pool has a limit")
    pool = backend.xp.get_default_memory_pool()
    load = network(blocks=12, width=128, samples=16)
    want, weights = history(load(None), CHANGES[:2]), 12 * 128 * 128 * 2

    fillers = []

    def limit(capacity):
        gc.collect()
        pool.set_limit(size=0)
        pool.free_all_blocks()
        # Gaps between other tests' arrays would be room too.
        while pool.free_bytes():
            fillers.append(pool.malloc(512))
        pool.set_limit(size=pool.total_bytes() + capacity)

    try:
        for capacity in (3 * weights, weights):
            limit(capacity)
            assert history(load(10**9), CHANGES[:2]) == want
        limit(weights // 50)
        with pytest.raises(explorer.ExplorerError, match=r"out of memory.*smaller batches"):
            load(10**9)
        limit(weights)
        assert backend.free_bytes() <= pool.get_limit()
    finally:
        pool.set_limit(size=0)


@pytest.mark.parametrize(
    ("line", "files"),
    [
        (
            "0::/job/step",
            {
                "job/step/memory.max": "max",
                "job/memory.max": "9000",
                "job/memory.current": "7000",
                "job/memory.stat": "anon 5500\nfile 1500\nshmem 500\n",
            },
        ),
        (
            "4:memory:/docker/hidden",
            {
                "memory/memory.limit_in_bytes": "9000",
                "memory/memory.usage_in_bytes": "7000",
                "memory/memory.stat": "total_cache 1000\n",
            },
        ),
    ],
)
def test_free_memory_is_within_the_containers_limit(tmp_path, line, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": f"{line}\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host_memory.free_bytes(tmp_path) == 3000


def test_explorers_without_a_budget_share_one(explore, backend, monkeypatch, rng):
    nodes = [node("Tanh", f"t{i}" if i else "x", f"t{i + 1}") for i in range(12)]
    x = f32(rng.normal(size=(64, 256)))
    shared, caches = SharedBudget(backend), []
    monkeypatch.setattr("explorer.runtime.cache.shared_budget", lambda _: shared)
    monkeypatch.setattr(
        backend, "free_bytes", lambda: 160 * x.nbytes - sum(c.bytes for c in caches)
    )
    explorers = []
    for _ in range(5):
        explorers.append(explore(nodes, {"x": x}, outputs="t12"))
        caches.append(explorers[-1]._evaluator.engine.worker.cache)
    drifts = set()
    for ex, own in [*zip(explorers, caches, strict=True)] * 2:
        ex.set("*", "float16")
        ex.set(ex.layers[-1], "bfloat16" if len(drifts) % 2 else "float32")
        drifts.add((len(drifts), ex.run().drift))
        assert sum(each.bytes for each in caches) <= 40 * x.nbytes
        # The one in use has more than an equal share.
        assert own.bytes > 12 * x.nbytes
    assert len({drift for _, drift in drifts}) == 2
