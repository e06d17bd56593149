import contextlib
import functools
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.support import ROOT, require


@pytest.fixture(scope="session")
def mxnet():
    """Call a function of peer.py."""
    python = ROOT / ".venv-mxnet" / "bin" / "python"
    require(python.exists(), "real MXNet is not installed: run `make .venv-mxnet`")
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(mkldnn):
            command = [python, Path(__file__).with_name("peer.py")]
            environment = os.environ | {"MXNET_MKLDNN_ENABLED": str(int(mkldnn))}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            return stack.enter_context(subprocess.Popen(command, env=environment, **pipes))

        def call(*request, mkldnn=True):
            peer = start(mkldnn)
            print(json.dumps(request, default=str), file=peer.stdin, flush=True)
            answer = json.loads(peer.stdout.readline())
            assert "error" not in answer, answer["error"]
            return answer["result"]

        yield call


@pytest.fixture
def run_in_mxnet(mxnet):
    def run(stem, inputs, **options):
        names = [f"data{index}" for index in range(len(inputs))] if len(inputs) > 1 else ["data"]
        np.savez(f"{stem}.npz", **dict(zip(names, inputs, strict=True)))
        mxnet("run", stem, names, **options)
        return list(np.load(f"{stem}.npz").values())

    return run
