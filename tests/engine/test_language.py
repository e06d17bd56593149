"""A causal language model's figures, against NumPy and SciPy. No name tells what the model is."""

import json
import math

import numpy as np
import pytest
from scipy.special import log_softmax

from explorer.app.cli import main
from tests.support import constant, node

TOKENS, WIDTH = 40, 8


def decoder(rng, *, causal=True, classes=TOKENS, last="Identity"):
    """One layer of attention between a table and a head, as nodes and weights."""
    nodes = [
        node("Gather", "table a", "x", "embed"),
        node("Transpose", "x", "keys", perm=[0, 2, 1]),
        node("MatMul", "x keys", "products", "products"),
        constant("axis", [1], np.int64),
        constant("lowest", -1e9),
        node("Unsqueeze", "b axis", "row"),
        node("Shape", "products", "size"),
        node("Expand", "row size", "square"),
        node("Trilu", "square", "seen", upper=0) if causal else node("Identity", "square", "seen"),
        node("Cast", "seen", "shown", to=9),
        node("Where", "shown products lowest", "masked", "mask"),
        node("Softmax", "masked", "shares", "softmax"),
        node("MatMul", "shares x", "mixed", "mix"),
        node("Add", "x mixed", "h", "add"),
        node("MatMul", "h w", "z", "head"),
        node(last, "z", "y", "last"),
    ]
    shapes = {"table": (TOKENS, WIDTH), "w": (WIDTH, classes)}
    return nodes, {name: rng.normal(0, 0.5, x).astype("f4") for name, x in shapes.items()}


def batch_of(rng, lengths, side="right"):
    mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
    mask = mask[:, ::-1] if side == "left" else mask
    return {"a": rng.integers(2, TOKENS, mask.shape), "b": mask.astype(np.int64)}


@pytest.mark.parametrize(("side", "last"), [("right", "Identity"), ("left", "Softmax")])
def test_figures_are_of_the_real_positions_of_all_batches(explore, rng, side, last):
    nodes, weights = decoder(rng, last=last)
    batches = [batch_of(rng, lengths, side) for lengths in ([2, 1], [30, 4, 17], [25, 60])]
    seen = []
    ex = explore(nodes, batches, weights, metric=lambda *given: seen.append(given[:2]) or 0)
    ex.set("*", "int4")
    seen.clear()
    result = ex.run()

    losses, divergences, same = [], [], []
    for batch, pair in zip(batches, seen, strict=True):
        for row, real in enumerate(batch["b"] == 1):
            scores = np.array([each["y"][row, real] for each in pair], float)
            q, p = logs = log_softmax(np.log(scores) if last == "Softmax" else scores, -1)
            losses += [-logs[:, at, token] for at, token in enumerate(batch["a"][row, real][1:])]
            divergences += list((np.exp(p) * (p - q)).sum(1))
            same += list(p.argmax(1) == q.argmax(1))
    ours, theirs = np.exp(np.mean(losses, 0))
    assert ours != pytest.approx(theirs, rel=1e-4)
    assert (result.perplexity, result.reference_perplexity) == pytest.approx((ours, theirs), 1e-6)
    assert result.kl_divergence == pytest.approx(np.mean(divergences), rel=1e-6)
    assert result.kl_p99 == pytest.approx(np.percentile(divergences, 99), rel=1e-6)
    assert result.agreement == pytest.approx(np.mean(same))
    assert repr(result).startswith(
        f"<Result: KL {result.kl_divergence:.3g} (99th percentile {result.kl_p99:.3g}), top-token "
        f"agreement {result.agreement:.1%}, perplexity {ours:.2f} (reference {theirs:.2f}), "
    )


@pytest.mark.parametrize(
    ("options", "lengths"),
    [({"causal": False}, [9, 5]), ({"classes": 7}, [9, 5]), ({}, [2, 2])],
    ids=["it sees later tokens", "it tags tokens", "too short to tell"],
)
def test_other_models_have_no_perplexity(explore, rng, options, lengths):
    nodes, weights = decoder(rng, **options)
    result = explore(nodes, batch_of(rng, lengths), weights).run()
    assert (result.perplexity, result.reference_perplexity, result.kl_p99) == (None,) * 3
    assert repr(result).startswith("<Result: drift 0, top-1 agreement")


def test_a_run_that_overflows_has_an_infinite_perplexity(explore, rng):
    nodes, weights = decoder(rng)
    weights["w"] *= 4
    ex = explore(nodes, batch_of(rng, [9, 5]), weights)
    ex.set("head", "float_e2m5")
    result = ex.run()
    assert result.perplexity == result.kl_p99 == math.inf
    assert result.reference_perplexity < math.inf


def test_the_report_and_the_command_lead_with_them(explore, rng, tmp_path, capsys):
    nodes, weights = decoder(rng)
    np.savez(tmp_path / "x.npz", **(batch := batch_of(rng, [9, 5])))
    ex = explore(nodes, batch, weights)
    ex.set("*", "int4")
    result, page = ex.run(), tmp_path / "report.html"
    command = ["check", str(tmp_path / "model.onnx"), "--inputs", str(tmp_path / "x.npz")]
    command += ["--weights", "int4", "--device", ex.device]

    assert main([*command, "--report", str(page), "--max-kl", str(result.kl_divergence / 2)]) == 1
    titles = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert titles[:5] == ["Plan", "KL", "Agreement", "Perplexity", "Drift"]
    cards = "KL divergence", "99th", "Top-token", f"{result.perplexity:.2f}", "Output drift"
    places = list(map(page.read_text().index, cards))
    assert places == sorted(places)

    assert main([*command, "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    for name in ("kl_divergence", "kl_p99", "agreement", "perplexity", "reference_perplexity"):
        assert document[name] == getattr(result, name)
