"""A script that tries a model in ONNX Runtime. It runs apart, so that a crash loses nothing.

Its arguments are the model, a folder and modes. It reads ``inputs.npz`` there, if there is one.
For each mode it prints a line of JSON on loading, and then saves the outputs or prints another.
A mode is "plain", "optimised", or the session options to switch on, joined by " and ".
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np


def main(model: str, folder: Path, modes: list[str]) -> None:
    import onnxruntime

    levels = onnxruntime.GraphOptimizationLevel
    for mode in modes:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        if mode == "plain":
            options.graph_optimization_level = levels.ORT_DISABLE_ALL
        elif mode != "optimised":
            for key in mode.split(" and "):
                options.add_session_config_entry(key, "1")
        try:
            session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
            _report(mode=mode, loads=True)
            if (folder / "inputs.npz").exists():
                names = [value.name for value in session.get_inputs()]
                feeds = dict(zip(names, np.load(folder / "inputs.npz").values(), strict=True))
                np.savez(folder / f"{mode}.npz", *session.run(None, feeds))
        except Exception as error:  # Its errors have no common base.
            _report(mode=mode, error=str(error))
        session = None


def _report(**facts: Any) -> None:
    print(json.dumps(facts), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
