"""The CPU's threads and its reused memory."""

import contextlib
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

from explorer.devices import CPU
from explorer.devices.cpu import buffers
from explorer.devices.cpu.parallel import parallel_for, serial_blas
from explorer.devices.fusion import Formula
from explorer.formats.floats import FLOAT16
from tests.support import f32, node

pytestmark = pytest.mark.usefixtures("fusing")


def test_results_do_not_depend_on_the_number_of_threads(explore, device, rng):
    if device != "cpu":
        pytest.skip("only the CPU has threads")
    nodes = [
        node("Conv", "x k", "a", pads=[1, 1, 1, 1]),
        node("MatMul", "a w", "b"),
        node("Einsum", "b b", "c", equation="nchw,ndhw->ncd"),
        node("Softmax", "b", "y"),
    ]
    weights = {"k": f32(rng.normal(size=(37, 9, 3, 3))), "w": f32(rng.normal(size=(61, 99))) / 99}
    inputs, results = {"x": f32(rng.normal(size=(3, 9, 50, 61)))}, []
    for threads in (1, 2, 5):
        with threadpoolctl.threadpool_limits(threads):
            ex = explore(nodes, inputs, weights, outputs="y c")
            ex.set("*", "float16")
            results.append(ex.run())
            blas = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
            assert {library["num_threads"] for library in blas} <= {threads}
    for result in results[1:]:
        assert dict(result.layers) == dict(results[0].layers)
        for name in ("y", "c"):
            np.testing.assert_array_equal(result.reference[name], results[0].reference[name])
            np.testing.assert_array_equal(result.outputs[name], results[0].outputs[name])


def test_error_in_any_task_reaches_the_caller():
    with threadpoolctl.threadpool_limits(3):
        for failing in range(0, 40, 7):
            with pytest.raises(ZeroDivisionError):
                parallel_for(lambda task: np.ones(9999).sum() + 1 / task, range(-failing, 40))


def test_workers_take_part_and_are_waited_for():
    meeting, finished = threading.Barrier(3, timeout=60), []

    def work(task):
        meeting.wait()
        if threading.current_thread() is not threading.main_thread():
            threading.Event().wait(0.05)  # Longer than the caller stays awake.
        finished.append(task)

    with threadpoolctl.threadpool_limits(3):
        parallel_for(work, range(3))
    assert sorted(finished) == [0, 1, 2]


def test_callers_that_share_the_workers_each_get_their_own_results(rng):
    x = f32(rng.normal(size=300_000))
    wanted = [f32((x + f32(n)).astype(np.float16)) for n in range(3)]

    def all_right(n):
        sums = (CPU.round(Formula.of("add", x, f32(n)), FLOAT16) for _ in range(150))
        return all(np.array_equal(y, wanted[n]) for y in sums)

    with threadpoolctl.threadpool_limits(4), ThreadPoolExecutor(3) as callers:
        assert all(callers.map(all_right, range(3)))


def test_work_goes_on_after_a_fork_and_at_exit():
    code = """
import atexit, os, numpy as np, threadpoolctl
from explorer.devices import CPU
threadpoolctl.threadpool_limits(3)
x = np.ones((600, 600), "f4")
def show():
    print((CPU.matmul(x, x) == 600).all(), flush=True)
atexit.register(show)
kept = CPU.matmul(x, x)
if not os.fork():
    show()
    os._exit(0)
os.wait()
show()
"""
    done = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", code], capture_output=True, text=True, timeout=120
    )
    assert (done.stdout.split(), done.stderr, done.returncode) == (["True"] * 3, "", 0)


def test_threads_that_share_one_heap_do_not_share_a_kernels_scratch():
    """With one arena, as in many containers, glibc hands what one thread frees to the next."""
    code = """
import numpy as np, threadpoolctl
from explorer.devices import CPU
from explorer.devices.fusion import Formula
from explorer.formats.floats import FLOAT16
threadpoolctl.threadpool_limits(3)
x = np.random.default_rng(0).normal(size=10**6).astype("f4")
want = np.maximum(x, 0).astype("f2").astype("f4")
print(sum((CPU.round(Formula.of("relu", x), FLOAT16) != want).any() for _ in range(200)))
"""
    settings = os.environ | {"MALLOC_ARENA_MAX": "1"}
    done = subprocess.run(
        [sys.executable, "-c", code], env=settings, capture_output=True, text=True, timeout=120
    )
    assert (done.stdout.strip(), done.returncode) == ("0", 0), done.stderr


def test_memory_is_reused_only_when_no_view_of_it_is_left():
    first = buffers.empty((300, 300))
    address, view = first.ctypes.data, first.reshape(-1)[5:].view(np.int32)
    del first
    others = [buffers.empty((300, 300)) for _ in range(20)]
    assert address not in [each.ctypes.data for each in others]
    del view
    assert buffers.empty((300, 300)).ctypes.data == address


def test_an_interrupt_anywhere_in_a_nested_product_leaves_blas_its_threads():
    x = np.ones((3, 3), "f4")

    def finishes(steps):
        def trace(*_):
            if next(steps, None) is None:
                raise KeyboardInterrupt
            return trace

        before = sys.gettrace()
        with contextlib.suppress(KeyboardInterrupt), serial_blas():
            try:
                sys.settrace(trace)
                return CPU.matmul(x, x).all()
            finally:
                sys.settrace(before)
        return False

    with threadpoolctl.threadpool_limits(2):
        assert next(n for n in range(999) if finishes(iter(range(n)))) > 3
        blas = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
        assert {library["num_threads"] for library in blas} == {2}


def test_blas_is_held_to_one_thread_from_any_thread():
    def counts():
        blas = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
        return [library["num_threads"] for library in blas]

    def held():
        with serial_blas():
            return min(counts())

    with threadpoolctl.threadpool_limits(2), ThreadPoolExecutor(1) as widget:
        assert [held(), widget.submit(held).result(), held()] == [1, 1, 1]
        assert set(counts()) == {2}
