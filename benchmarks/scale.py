"""How memory and time grow with the model, the toggles, the batches and the layers.

    python benchmarks/scale.py [weights] [billion] [toggles] [batches] [layers] [cache]

Each figure comes from a process of its own, so that its peak is its own. Times are CPU times.
The first three need the torch extra, and download SmolLM2. Linux only.
"""

import argparse
import gc
import multiprocessing
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import explorer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MB = 10**6
FORMATS = ("float16", "bfloat16", "int8", "int4", "float32")


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def memory(field: str) -> int:
    """VmRSS is what is resident now, mapped files included, and VmHWM its peak."""
    lines = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(lines[field].split()[0]) * 1024


def reset_peak() -> int:
    Path("/proc/self/clear_refs").write_text("5")
    return memory("VmRSS")


def cpu_seconds(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.process_time()
    outcome = work()
    return time.process_time() - start, outcome


def save_network(path: Path, layers: int, width: int) -> Path:
    """Residual blocks of four layers: a norm, a product, an activation and a sum."""
    rng, nodes, weights, x = np.random.default_rng(0), [], {}, "x"
    for i in range(layers // 4):
        weights[f"g{i}"] = np.ones(width)
        weights[f"w{i}"] = rng.normal(size=(width, width)) / np.sqrt(width)
        for scope, op, inputs, output in (
            ("norm/", "LayerNormalization", [x, f"g{i}"], f"n{i}"),
            ("dense/", "MatMul", [f"n{i}", f"w{i}"], f"p{i}"),
            ("act/", "Tanh", [f"p{i}"], f"t{i}"),
            ("", "Add", [x, f"t{i}"], f"s{i}"),
        ):
            nodes.append(helper.make_node(op, inputs, [output], f"/blocks.{i}/{scope}{op}"))
        x = f"s{i}"
    ports = [[helper.make_tensor_value_info(name, 1, ["n", width])] for name in ("x", x)]
    stored = [numpy_helper.from_array(w.astype(np.float32), name) for name, w in weights.items()]
    graph = helper.make_graph(nodes, "network", *ports, stored)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]), path)
    return path


def inputs(batches: int, rows: int, width: int) -> list[np.ndarray]:
    return list(np.random.default_rng(0).standard_normal((batches, rows, width), np.float32))


def warm_up(folder: Path) -> None:
    """Load the kernels and the lazy imports, which belong to the interpreter."""
    path = save_network(folder / "warm.onnx", 8, 128)
    for rows in (2, 128):
        ex = explorer.load(path, inputs=inputs(1, rows, 128), device="cpu")
        for name in FORMATS:
            ex.set("*", name)
            ex.run()
    gc.collect()


def toggle(ex: explorer.Explorer, count: int, rng: np.random.Generator) -> None:
    for _ in range(count):
        ex.set(rng.choice(ex.layers), rng.choice(FORMATS))
        ex.run()


def load_smollm2(
    folder: Path, model: str | Path, budget: int, shape: tuple[int, int]
) -> tuple[explorer.Explorer, int]:
    """Return it with the size of the interpreter, from which the peak is counted."""
    if model == SMOLLM2:
        import transformers

        from explorer.importers.torch import source as module_sources  # noqa: F401

        transformers.LlamaForCausalLM  # noqa: B018
    warm_up(folder)
    ids = np.random.default_rng(0).integers(1000, 20000, shape)
    feeds, interpreter = {"input_ids": ids, "attention_mask": np.ones_like(ids)}, reset_peak()
    return explorer.load(model, inputs=feeds, device="cpu", cache_bytes=budget), interpreter


def smollm2(folder: Path, budget: int, exported: bool) -> tuple[int, int, int, int, float]:
    """Return the checkpoint's size, the interpreter's, two peaks above it, and a pass's time."""
    os.environ["EXPLORER_CACHE"] = str(folder)  # So the first of these converts the model.
    export = folder / "m.safetensors"
    ex, interpreter = load_smollm2(folder, export if exported else SMOLLM2, budget, (2, 32))
    loading, size = memory("VmHWM") - interpreter, ex.run().memory.parameters
    reset_peak()
    ex.set("*", "int8")
    seconds, _ = cpu_seconds(ex.run)
    ex.set("*", "bfloat16", weights="int4")
    ex.run()
    toggle(ex, 4, np.random.default_rng(0))
    running = memory("VmHWM") - interpreter
    if not export.exists():
        ex.reset()
        ex.export(export)
    return size, interpreter, loading, running, seconds


def weights(folder: Path) -> None:
    print("SmolLM2 on 2 × 32 tokens: peaks above the interpreter, and the limit, in MB")
    for source, budget in (
        ("converted", 0),
        ("by its id", 0),
        ("by its id", 500 * MB),
        ("its export", 0),
        ("its export", 2500 * MB),
    ):
        figures = apart(smollm2, folder, budget, source == "its export")
        size, interpreter, loading, running, seconds = figures
        print(
            f"  {source:10}  budget {budget // MB:4}  "
            f"interpreter {interpreter // MB}  loading {loading // MB}  running {running // MB}  "
            f"limit {int(2.2 * size + budget) // MB}  int8 pass {seconds:.1f} s"
        )


def save_billion(folder: Path) -> None:
    """A random Llama of 1.07 billion parameters, with SmolLM2's tokenizer."""
    import torch
    import transformers

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64}
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(SMOLLM2, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    values = torch.randn(2**20 + 1).bfloat16() / 50  # Repeated, since drawing them all is slow.
    for shift, weight in enumerate(model.parameters()):
        own = values.roll(shift).repeat(weight.numel() // len(values) + 1)[: weight.numel()]
        weight.data.copy_(own.view_as(weight) + (weight.ndim == 1))
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(folder)


def billion_peaks(folder: Path) -> dict[str, int]:
    os.environ["EXPLORER_CACHE"] = str(folder / "cache")
    ids, peaks = np.random.default_rng(0).integers(1000, 20000, (1, 64)), {}
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    ex = explorer.load(folder, inputs=feeds, target="llama.cpp", device="cpu", cache_bytes=0)
    peaks["loading"] = memory("VmHWM")
    ex.set("*", "q4_0")
    for name, work in (("running", ex.run), ("exporting", lambda: ex.export(folder / "m.gguf"))):
        reset_peak()
        work()
        peaks[name] = memory("VmHWM")
    return peaks


def billion(folder: Path) -> None:
    apart(save_billion, folder)
    size = (folder / "model.safetensors").stat().st_size
    print(
        f"A Llama of {size // MB} MB in q4_0, without a cache: the process's peaks, over that size"
    )
    print("  " + "  ".join(f"{k} {x / size:.2f}" for k, x in apart(billion_peaks, folder).items()))


def toggled(folder: Path) -> list[int]:
    """Each peak is that of its own 50 toggles."""
    ex, interpreter = load_smollm2(folder, SMOLLM2, 500 * MB, (1, 8))
    rng, peaks = np.random.default_rng(0), []
    for _ in range(5):
        reset_peak()
        toggle(ex, 50, rng)
        peaks.append(memory("VmHWM") - interpreter)
    return peaks


def toggles(folder: Path) -> None:
    peaks = ", ".join(str(peak // MB) for peak in apart(toggled, folder))
    print(f"SmolLM2 on 8 tokens, with a budget of 500 MB: the peak of each 50 toggles, {peaks} MB")


def streamed(folder: Path, count: int) -> tuple[float, int]:
    warm_up(folder)
    path, batches = save_network(folder / "m.onnx", 96, 256), inputs(count, 256, 256)
    interpreter = reset_peak()

    def work() -> None:
        ex = explorer.load(path, inputs=batches, device="cpu", cache_bytes=16 * MB)
        ex.set("*", "float16")
        ex.run()

    seconds, _ = cpu_seconds(work)
    return seconds, memory("VmHWM") - interpreter - sum(x.nbytes for x in batches)


def batches(folder: Path) -> None:
    (short, low), (long, high) = (apart(streamed, folder, count) for count in (20, 200))
    print(
        f"200 batches against 20: {long / short:.1f} times the time. Peak above the interpreter "
        f"and the copy of the inputs: {high // MB} MB against {low // MB} MB"
    )


def deep(folder: Path) -> dict[str, float]:
    """The models take turns at equal work, since a shared machine's speed wanders."""
    warm_up(folder)
    paths = {count: save_network(folder / f"{count}.onnx", count, 16) for count in (500, 5000)}
    _steps(paths[500])
    totals: dict[int, Counter[str]] = {500: Counter(), 5000: Counter()}
    for count in [*[500] * 5, 5000, *[500] * 5] * 2:
        gc.collect()
        totals[count].update(_steps(paths[count]))
    return {step: 10 * totals[5000][step] / seconds for step, seconds in totals[500].items()}


def _steps(path: Path) -> dict[str, float]:
    times = {}
    times["load"], ex = cpu_seconds(
        lambda: explorer.load(path, inputs=inputs(1, 8, 16), device="cpu")
    )
    steps = {
        "run": lambda: (ex.set("*", "float16"), ex.run()),
        "toggle": lambda: (ex.set(ex.layers[len(ex.layers) // 2], "float32"), ex.run()),
        "assign a plan": lambda: setattr(ex, "plan", dict(ex.plan)),
        "show the widget": lambda: (ex._repr_mimebundle_(), ex.wait(), ex.close()),
        "sensitivity": lambda: ex.sensitivity(["int8"]),
    }
    times |= {name: cpu_seconds(work)[0] for name, work in steps.items()}
    return times | {"load and run": times["load"] + times["run"]}


def layers(folder: Path) -> None:
    ratios = ", ".join(f"{step} {ratio:.1f}" for step, ratio in apart(deep, folder).items())
    print(f"5,000 layers against 500, in time: {ratios}")


def short_of_cache(folder: Path) -> dict[float, float]:
    """Return a toggle's mean time for each share of the reference's activations that fits."""
    warm_up(folder)
    path, batches = save_network(folder / "m.onnx", 96, 256), inputs(4, 256, 256)
    activations, explorers = 96 * sum(x.nbytes for x in batches), {}
    for share in (0, 0.1, 0.25, 0.5, 1, 4):
        budget = int(share * activations)
        explorers[share] = ex = explorer.load(
            path, inputs=batches, device="cpu", cache_bytes=budget
        )
        ex.set("*", "float16")
        ex.run()
    times = dict.fromkeys(explorers, 0.0)
    for layer in np.random.default_rng(0).permutation(ex.layers[2::6]):
        for share, ex in explorers.items():
            ex.set(layer, "bfloat16")
            times[share] += cpu_seconds(ex.run)[0]
    return times


def cache(folder: Path) -> None:
    times = apart(short_of_cache, folder)
    print("A toggle against one with ample cache, by the budget over the reference's activations")
    print("  " + "  ".join(f"{share}: {each / times[4]:.1f}" for share, each in times.items()))


def main() -> None:
    parts = {each.__name__: each for each in (weights, billion, toggles, batches, layers, cache)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    chosen = parser.parse_args().parts or parts
    if unknown := set(chosen) - set(parts):
        parser.error(f"unknown parts: {sorted(unknown)}")
    for name in chosen:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
