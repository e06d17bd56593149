"""Python runs ahead of the CPU's kernels, and nothing reads a value before it is there."""

import functools
import sys
import tracemalloc

import numpy as np
import onnx
import pytest
import threadpoolctl

import explorer
from explorer.devices import CPU
from explorer.devices.base import StatsRequest
from explorer.devices.cpu import buffers, copying, instruction_queue, products, scaling
from explorer.devices.fusion import Formula
from explorer.formats.floats import FLOAT16, FLOAT32
from explorer.ops import find_operator
from explorer.ops.calling import compute
from explorer.ops.registry import OPSET
from explorer.runtime.batch_pass import Cancelled
from tests.conformance import all_cases
from tests.engine.test_reruns import DTYPES, random_network
from tests.support import f32, node, onnx_model


@pytest.fixture(autouse=True)
def everything_is_queued(monkeypatch, fusing):
    """Small tensors then have many parts, and NaNs until their instructions have run."""
    empty = buffers.empty

    def spoiled(*given):
        (y := empty(*given)).fill(np.nan)
        return y

    def clear():
        copying.partition_of.cache_clear()
        copying.layout_of.cache_clear()

    monkeypatch.setattr(buffers, "empty", spoiled)
    monkeypatch.setattr(copying, "PART", 32)
    monkeypatch.setattr(scaling, "_SHARED_PART", 16)
    monkeypatch.setattr(products, "TASK", 1)
    monkeypatch.setattr(products, "_THIN", 1)
    clear()
    yield
    clear()


def queued(work):
    """Run a function at once, as queued work on one thread, and give its outcome its name."""
    with threadpoolctl.threadpool_limits(1):
        return CPU.queued(work)


def later(x, fmt=FLOAT32):
    return CPU.round(Formula.of("negate", -x), fmt, later=True)


def test_work_for_later_is_not_done_until_it_is_waited_for(rng):
    x, calls = f32(rng.normal(size=(9, 40))), []

    @queued
    def _():
        y = later(x, FLOAT16)
        CPU.when_done(y, lambda: calls.append(y.copy()))
        CPU.wait(x)
        assert np.isnan(y).all()
        assert not calls
        CPU.wait(y.T[1:])
        np.testing.assert_array_equal(calls, [f32(x.astype(np.float16))])

    np.testing.assert_array_equal(later(x), x)


def test_steps_are_fused_only_where_each_part_needs_no_other(rng, monkeypatch):
    x, sizes = f32(rng.normal(size=(32, 32))), []
    words = instruction_queue._Group.words
    monkeypatch.setattr(
        instruction_queue._Group, "words", lambda own: sizes.append(len(own.rows)) or words(own)
    )

    @queued
    def centred():
        scaled = CPU.round(Formula.of("multiply", later(x), f32(3)), FLOAT32, later=True)
        shares = CPU.round(Formula.of("softmax", scaled), FLOAT16, later=True)
        crossed = CPU.round(Formula.of("add", shares, shares.T), FLOAT32, later=True)
        return CPU.round(Formula.of("subtract", crossed, crossed[-1]), FLOAT32, later=True)

    assert [size for size in sizes if size] == [4, 1, 1]
    want = np.exp(3.0 * x) / np.exp(3.0 * x).sum(1, keepdims=True)
    np.testing.assert_allclose(centred, want + want.T - (want + want.T)[-1], atol=2e-3)


def test_a_value_is_not_overwritten_before_earlier_work_has_read_it(rng):
    small, large = f32(rng.normal(size=8)), f32(rng.normal(size=(50, 8)))
    want = large + small

    @queued
    def y():
        y = CPU.round(Formula.of("add", large, small), FLOAT32, later=True)
        CPU.round(Formula.of("negate", small, spare=True), FLOAT32, later=True)
        return y

    np.testing.assert_array_equal(y, want)


@functools.cache
def single_nodes():
    """ONNX's cases of one operator on float32 tensors."""
    found = []
    for case in all_cases():
        (proto, *others), (inputs, _) = case.model.graph.node, case.data_sets[0]
        opset = min(case.model.opset_import[0].version, OPSET)
        operator = None if others or proto.domain else find_operator(proto.op_type, opset)
        if operator and all(isinstance(x, np.ndarray) for x in inputs) and not operator.draws:
            inputs = [f32(x) if x.dtype == np.float64 else x for x in inputs]
            given = dict(zip((each.name for each in case.model.graph.input), inputs, strict=True))
            found.append((proto, operator, [given.get(name) for name in proto.input]))
    # None of its own cases makes an Einsum copy an operand.
    einsum = onnx.helper.make_node("Einsum", ["a", "b"], ["y"], equation="ijk,kjl->il")
    operands = list(f32(np.random.default_rng(0).normal(size=(2, 5, 5, 5))))
    return [*found, (einsum, find_operator("Einsum"), operands)]


@pytest.mark.parametrize("view", [lambda x: x, np.transpose], ids=["contiguous", "transposed"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_no_operator_reads_an_input_before_it_is_there(view):
    def outputs(proto, operator, inputs, allowed):
        values = map(onnx.helper.get_attribute_value, proto.attribute)
        attributes = {
            each.name: value.decode() if isinstance(value, bytes) else value
            for each, value in zip(proto.attribute, values, strict=True)
        }

        def work():
            given = [
                view(later(view(x))) if x is not None and x.dtype == "f4" and x.size > 1 else x
                for x in inputs
            ]
            ys = compute(
                operator, given, attributes, len(proto.output), CPU, verify=True, fuse=True
            )
            return [CPU.round(y, FLOAT32) if isinstance(y, Formula) else y for y in ys]

        return CPU.queued(work, allowed)

    checked = set()
    with threadpoolctl.threadpool_limits(1):
        for case in single_nodes():
            try:
                want = outputs(*case, False)
            except Exception:  # It needs the importer, or is refused.
                continue
            for got, expected in zip(outputs(*case, True), want, strict=True):
                np.testing.assert_equal(
                    getattr(got, "items", got), getattr(expected, "items", expected)
                )
            checked.add(case[0].op_type)
    assert len(checked) > 120
    assert {"Gemm", "Conv", "Einsum", "Reshape", "Concat", "Attention", "MaxPool"} <= checked


def network(tmp_path, rng):
    nodes, batches, weights, output = random_network(rng)
    onnx.save(onnx_model(nodes, batches[0], weights, output), path := tmp_path / "model.onnx")
    return functools.partial(explorer.load, path, inputs=batches, device="cpu"), output


def assert_same(got, want, output):
    np.testing.assert_array_equal(got.outputs[output], want.outputs[output], strict=True)
    assert (got.drift, got.findings) == (want.drift, want.findings)
    assert dict(got.layers) == dict(want.layers)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("seed", range(5))
def test_a_queued_run_has_the_bits_of_one_step_at_a_time(tmp_path, seed, threads):
    load, output = network(tmp_path, rng := np.random.default_rng(seed))
    with threadpoolctl.threadpool_limits(threads):
        ex, plain = load(), load(cache_bytes=0)
        for _ in range(8):
            weights = rng.choice([None, "int8", "uint4", "nvfp4", "tf32"])
            inputs = rng.choice([None, None, "uint8", "int8_dynamic", "mxfp4", "nvfp4"])
            layers = rng.choice(["*", *ex.layers])
            ex.set(layers, rng.choice(DTYPES), weights=weights, inputs=inputs)
            plain.plan = ex.plan
            assert_same(ex.run(), plain.run(), output)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_run_that_is_stopped_anywhere_leaves_nothing_unfinished_in_the_cache(tmp_path, threads):
    load, output = network(tmp_path, np.random.default_rng(1))
    ex, plain = load(), load(cache_bytes=0)
    for each in (ex, plain):
        each.set("*", "float16", weights="int8")
    want, stops = plain.run(), 0

    def interrupt(steps):
        def trace(frame, *_):
            if "queue" not in frame.f_code.co_filename:
                return None
            if next(steps, None) is None:
                raise KeyboardInterrupt
            return trace

        before = sys.gettrace()
        try:
            sys.settrace(trace)
            ex.run()
        finally:
            sys.settrace(before)

    def cancel(steps):
        ex._evaluator.run(ex.plan, lambda: next(steps, None) is None)

    with threadpoolctl.threadpool_limits(threads):
        for stop, counts in ((cancel, range(0, 30, 2)), (interrupt, range(0, 3000, 37))):
            for count in counts:
                ex._evaluator.forget_plans()
                try:
                    stop(iter(range(count)))
                except (Cancelled, KeyboardInterrupt):
                    stops += 1
                assert_same(ex.run(), want, output)
    assert stops > 80


@pytest.mark.parametrize("op", ["Tanh", "Relu"])
def test_the_queue_keeps_no_more_alive_than_the_budget_allows(tmp_path, rng, monkeypatch, op):
    """NumPy computes a Tanh, so its output is only measured by the queue."""
    monkeypatch.setattr(copying, "PART", 2**15)
    x = {"t0": f32(rng.normal(size=(500, 500)))}
    nodes = [node(op, f"t{i}", f"t{i + 1}") for i in range(60)]
    onnx.save(onnx_model(nodes, x, {}, "t60"), path := tmp_path / "model.onnx")

    def peak(budget):
        tracemalloc.start()
        try:
            explorer.load(path, inputs=x, device="cpu", cache_bytes=budget)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(0)  # It compiles the kernels.
    assert peak(10**7) < peak(0) + 10**7 + 2 * x["t0"].nbytes


def test_statistics_arrive_with_the_flush(rng):
    x, row = f32(rng.normal(size=(9, 40))), CPU.statistics_table(1)[0]

    @queued
    def _():
        CPU.measure(later(x), FLOAT16, StatsRequest(row))
        CPU.flush()
        assert row[0] == np.abs(x).max()


def test_an_interrupt_at_any_call_leaves_no_work_for_later(rng):
    x = f32(rng.normal(size=(9, 40)))

    def finishes(steps):
        def trace(*_):
            if next(steps, None) is None:
                raise KeyboardInterrupt

        before = sys.gettrace()
        try:
            sys.settrace(trace)
            CPU.queued(lambda: later(x))
        except KeyboardInterrupt as error:
            kept.append(error)  # As IPython keeps the last one.
            return False
        finally:
            sys.settrace(before)
        return True

    kept = []
    with threadpoolctl.threadpool_limits(1):
        later(x)
        while not finishes(iter(range(len(kept)))):
            np.testing.assert_array_equal(later(x), x)
    assert len(kept) > 10
