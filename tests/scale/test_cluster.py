"""Workers give exactly what a local run gives."""

import gc
import os
import subprocess
import sys
import threading
import time

import numpy as np
import onnx
import pytest
from distributed import Client, LocalCluster

import explorer
from explorer.runtime.cluster import backend as dask_backend
from explorer.runtime.cluster import remote
from tests.scale.support import batches_of, figures, residual_network
from tests.support import f32, node, onnx_model


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture
def load(tmp_path, rng):
    nodes, weights = residual_network(rng)
    batches, labels = batches_of(rng, 7), list(rng.integers(5, size=(7, 6)))
    onnx.save(onnx_model(nodes, batches[0], weights), path := tmp_path / "model.onnx")

    def load(count=7, **options):
        given = {"inputs": batches[:count], "labels": labels[:count], "device": "cpu"}
        return explorer.load(path, **given | options)

    return load


def payloads(client, kind):
    """How many each worker holds, and how many of those it has used."""

    def count(dask_worker):
        found = [x for x in dask_worker.data.values() if type(x).__name__ == kind]
        return len(found), sum(x.built is not None for x in found)

    return list(client.run(count).values())


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_runs_equal_local_ones_and_send_the_model_once(client, load, monkeypatch):
    def metric(outputs, reference, labels):
        return np.abs(outputs["y"] - reference["y"]).mean() + labels[0]

    sent, scatter = [], client.scatter
    monkeypatch.setattr(client, "scatter", lambda x, **k: sent.append(type(x)) or scatter(x, **k))
    here, there = load(metric=metric), load(metric=metric)
    for pattern, change in [
        ("*", {"dtype": "float16"}),
        ("block2", {"weights": "int4"}),
        ("head", {"weights": "int8", "inputs": "int8"}),
    ]:
        for ex in (here, there):
            ex.set(pattern, **change)
        assert figures(there.run(client=client)) == figures(here.run())
    assert sent.count(remote.ModelPayload) == 2
    assert payloads(client, "ModelPayload") == [(1, 1), (1, 1)]

    for ex in (here, there):  # A local run goes on from what the workers measured.
        ex.set("block3", "bfloat16")
    assert figures(there.run()) == figures(here.run())
    there.close()
    wait_until(
        lambda: payloads(client, "BatchPayload") == payloads(client, "ModelPayload") == [(0, 0)] * 2
    )


@pytest.mark.parametrize(("exact", "count"), [(False, 7), (True, 1), (True, 3)])
def test_sensitivities_equal_local_ones(client, load, exact, count):
    gc.collect()
    wait_until(lambda: payloads(client, "ModelPayload") == [(0, 0)] * 2)
    ex, formats = load(count), ["float16", "int4"]
    found = ex.sensitivity(formats, exact=exact, client=client)
    assert found == load(count).sensitivity(formats, exact=exact)
    assert payloads(client, "ModelPayload") == [(1, 1), (1, 1)]


def test_search_with_validation_equals_the_local_one(client, load, rng):
    request = {"max_drift": 0.02, "validate": batches_of(rng, 4)}
    got, want = load().search(**request, client=client), load().search(**request)
    assert (got.plan, got.frontier, dict(got.drifts)) == (want.plan, want.frontier, want.drifts)
    assert figures(got.result) == figures(want.result)
    assert got.runs == want.runs > 2


def test_padding_and_findings_equal_local_ones(client, tmp_path, rng):
    batches = [
        {"x": f32(rng.normal(size=(2, 5, 4)) * 300), "attention_mask": np.tri(2, 5, n, np.int64)}
        for n in range(3)
    ]
    onnx.save(onnx_model([node("Mul", "x x", "y")], batches[0]), path := tmp_path / "m.onnx")
    for dtype in ("bfloat16", "float16"):
        here, there = (explorer.load(path, inputs=batches, device="cpu") for _ in range(2))
        here.plan = there.plan = {"*": dtype}
        assert figures(there.run(client=client)) == figures(here.run())
    assert here.run().findings[0].kind == "overflow"


def test_errors_come_back_as_they_are(client, load):
    pid, lock = os.getpid(), threading.Lock()
    ex = load(metric=lambda *_: 1 / (os.getpid() == pid))
    ex.set("*", "float16")
    with pytest.raises(explorer.ExplorerError, match="metric raised ZeroDivisionError"):
        ex.run(client=client)
    ex = load(metric=lambda *_: lock.locked())
    ex.set("*", "float16")
    with pytest.raises(explorer.ExplorerError, match="metric cannot be sent"):
        ex.run(client=client)
    with pytest.raises(explorer.ExplorerError, match=r"must be a dask\.distributed\.Client"):
        ex.run(client="tcp://scheduler")
    with Client(client.scheduler.address, set_as_default=False) as closed:
        pass
    ex = load()
    ex.set("*", "float16")
    with pytest.raises(explorer.ExplorerError, match="has no scheduler"):
        ex.run(client=closed)
    assert ex.run().drift > 0


def test_a_lost_worker_changes_nothing(client, load, tmp_path):
    pid, fuse = os.getpid(), tmp_path / "fuse"

    def metric(outputs, reference, labels):
        try:
            if os.getpid() != pid:
                fuse.unlink()
                os._exit(1)
        except FileNotFoundError:
            pass
        return outputs["y"].max()

    here, there, before = load(metric=metric), load(metric=metric), set(client.nthreads())
    fuse.touch()
    here.plan = there.plan = {"*": "float16"}
    assert figures(there.run(client=client)) == figures(here.run())
    assert len(before - set(client.nthreads())) == 1

    client.wait_for_workers(2, 60)  # Its successor is sent the model in turn.
    here.plan = there.plan = {"*": "int8"}
    assert figures(there.run(client=client)) == figures(here.run())
    assert all(used for _, used in payloads(client, "ModelPayload"))


def test_a_cluster_without_workers_is_given_up(client, load, monkeypatch):
    monkeypatch.setattr(dask_backend, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(client, "nthreads", dict)
    with pytest.raises(explorer.ExplorerError, match="has had no worker"):
        load().sensitivity(client=client)


def test_importing_the_package_leaves_dask_alone():
    code = (
        "import sys; from explorer import *;"
        " sys.exit(bool({'dask', 'distributed'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
