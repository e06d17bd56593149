"""Refine in the widget, the report, the magic and the picker."""

import re

import numpy as np
import pytest
from IPython.core.interactiveshell import InteractiveShell

import explorer
from explorer.app.demo import DATA
from explorer.formats.presets import PRESETS
from explorer.ui.ranges import spans_for
from tests.app.support import click, exported, run_job, shown

MODEL = DATA / "digits.safetensors"
IMAGES = np.load(DATA / "digits.npz")["images"]


def narrowed(ex):
    ex.set("stage2", "int3")
    return ex


@pytest.fixture
def small():
    ex = narrowed(explorer.load(MODEL, inputs=IMAGES[:80], device="cpu"))
    yield ex
    ex.close()


def test_refine_is_one_step_and_says_which_samples_its_figures_are_of(small, tmp_path):
    view, steps = shown(small), []
    small.keep("plain")
    view.observe(lambda change: steps.append(change.new.get("step", "")), "task")
    outcome = run_job(small, "refine")["refine"]
    assert "Refined" in outcome["message"]
    assert any(step.endswith("%") for step in steps)
    result = small.run()
    assert view.figures["refined"] == [list(each.refined) for each in result.layers.values()]
    assert any(view.figures["refined"])
    assert view.verdict["samples"] == small._session.evaluator.measuring(result.plan).samples == 40
    assert not any("calibration=" in note for note in view.verdict["notes"])
    assert any("40 of 80" in note for note in view.verdict["notes"])

    small.keep("fitted")
    small.wait()
    for described in (view.kept.values(), view.frontier["tried"][-2:]):
        bases = [(each["refined"], each["samples"], each["current"]) for each in described]
        assert bases == [(False, 80, False), (True, 40, True)]

    exported(small, tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    count = sum(map(bool, view.figures["refined"]))
    assert f"; {count} refined. Measured on 40 samples" in page
    assert page.count(", refined (") == count
    assert len({len(re.findall("<t[hd]>", row)) for row in re.findall("<tr.*?</tr>", page)}) == 1

    click(view, "undo")
    small.wait()
    assert (view.verdict["refined"], view.verdict["samples"]) == (False, 80)
    assert view.kept["plain"]["current"]
    assert view.outcomes["refine"]["earlier"]
    assert not any(view.figures["refined"])


def test_refine_yields_to_a_change_that_was_made_meanwhile(small):
    view = shown(small)
    view.observe(lambda change: change.new.get("step") and small.set("head", "int8"), "task")
    outcome = run_job(small, "refine")["refine"]
    assert "was not applied" in outcome["message"]
    assert (view.plan["refined"], str(small.plan["head"].weights)) == (False, "int8")


def test_refined_plan_gets_no_estimate_and_a_search_finds_a_refined_one(small):
    view, reruns = shown(small), []
    small.sensitivity(["int3", "int8"])
    small.wait()
    view.observe(lambda change: reruns.append(change.new), "rerun")
    run_job(small, "refine")
    assert reruns[0] == {"estimate": None}
    request = {"formats": ["int8"], "budget": {"max_drift": 0.05}}
    assert run_job(small, "search", **request)["search"]["applied"]
    assert view.verdict["refined"]


@pytest.mark.parametrize(
    ("inputs", "advice"), [(IMAGES[:3], "calibration data of its own"), (None, "real inputs")]
)
def test_data_that_will_not_do_is_refused_in_the_widgets_words(inputs, advice):
    ex = narrowed(explorer.load(MODEL, inputs=inputs, device="cpu"))
    outcome = run_job(ex, "refine")["refine"]
    assert (outcome["tone"], shown(ex).plan["refined"]) == ("bad", False)
    assert advice in outcome["message"]
    assert "=" not in outcome["message"]
    ex.close()


@pytest.fixture
def explore():
    shell, opened = InteractiveShell.instance(), []
    shell.run_line_magic("load_ext", "explorer")
    shell.user_ns.update(some=IMAGES[:40], others=IMAGES[40:100], few=IMAGES[:3])
    yield lambda line: opened.append(shell.run_line_magic("explore", line)) or opened[-1]
    for each in opened:
        each.close()


def test_magic_takes_calibration_data_so_that_all_inputs_are_measured(explore):
    ex = narrowed(explore(f'"{MODEL}" --inputs some --calibration others --device cpu'))
    twin = explorer.load(MODEL, inputs=IMAGES[:40], calibration=IMAGES[40:100], device="cpu")
    run_job(ex, "refine")
    assert (shown(ex).verdict["refined"], shown(ex).verdict["samples"]) == (True, 40)
    assert ex.run().drift == narrowed(twin).refine().drift


def test_picker_refines_anew_on_other_data_and_loses_nothing_to_too_little(explore):
    picked = explore("--device cpu")
    picked._live()
    run_job(picked, "load", words={"calibration": "few"})
    assert shown(picked).verdict["samples"] == 360
    run_job(picked, "load", words={"inputs": "some"})
    before = narrowed(picked).refine()

    failure = run_job(picked, "load", words={"inputs": "few"})["load"]
    assert re.match("Nothing was loaded.*Refining needs at least 4", failure["message"])
    assert (picked.plan, picked.run().drift) == (before.plan, before.drift)

    picked.keep("fitted")
    run_job(picked, "load", words={"inputs": "few", "calibration": "others"})
    fresh = explorer.load(MODEL, inputs=IMAGES[:3], calibration=IMAGES[40:100], device="cpu")
    assert picked.run().drift == picked.kept["fitted"].drift == narrowed(fresh).refine().drift
    assert shown(picked).kept["fitted"]["samples"] == 3

    # Here only an earlier step is refined, so the error waits for Undo.
    picked.delete_kept("fitted")
    picked.reset()
    run_job(picked, "load", words={"inputs": "few"})
    view = shown(picked)
    assert "refusal" not in click(view, "undo")
    with pytest.raises(explorer.ExplorerError):
        picked.wait()
    assert "Refining needs at least 4" in view.rerun["error"]
    click(view, "undo")
    picked.wait()
    assert (view.rerun, view.plan["refined"]) == ({}, False)


def test_menus_have_each_preset_once_and_per_token_ones_for_inputs_alone(small):
    families = shown(small).structure["families"]
    offered = [(name, each["inputs_only"]) for each in families for name in each["formats"]]
    assert sorted(offered) == sorted((name, fmt.per_token) for name, fmt in PRESETS.items())


@pytest.mark.parametrize(
    ("name", "field", "steps"),
    [
        ("uint8", "inputs", (255, 127.5)),
        ("uint4_g64", "weights", (15, 7.5)),
        ("int8_dynamic", "inputs", (127, 127)),
        ("int4", "weights", (8, 8)),
        ("int4", "inputs", (7, 7)),
        ("int4_absmax", "weights", (7, 7)),
    ],
)
def test_range_of_an_integer_format_starts_at_one_step(name, field, steps):
    span = spans_for(explorer.Precision("float32", **{field: name}), field, 3.0)[0]
    assert (3 / span.smallest, 3 / span.normal, span.largest) == pytest.approx((*steps, 3))
