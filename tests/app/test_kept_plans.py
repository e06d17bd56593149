"""Plans under a name, and as code."""

import cProfile
import pstats

import pytest

import explorer
from explorer import Plan
from explorer.plan.code import as_code
from tests.app.support import click, run_job, shown


class Holder:
    """Takes the calls that the code makes, without a model."""

    def __init__(self, loaded):
        self.loaded, self.pinned = loaded, set()

    def reset(self):
        self.plan = self.loaded

    def pin(self, pattern):
        self.pinned |= set(self.loaded.select(pattern))

    def unpin(self, pattern):
        self.pinned -= set(self.loaded.select(pattern))

    def set(self, *arguments, **options):
        self.plan = self.plan.set(*arguments, **options)


def test_kept_plan_is_listed_with_its_figures_and_restored(ex):
    view = shown(ex)
    ex.set("*", "float16")
    half = ex.plan
    click(view, "keep", name="half")
    ex.wait()
    ex.set("*", "int8")
    ex.keep("small")
    ex.wait()
    assert {name: each["current"] for name, each in view.kept.items()} == {
        "half": False,
        "small": True,
    }
    assert ex.kept["half"].memory.parameters > ex.kept["small"].memory.parameters
    click(view, "restore", name="half")
    assert ex.plan == half
    with pytest.raises(explorer.ExplorerError, match="under a name"):
        ex.keep(" ")


def test_widget_asks_before_a_kept_plan_is_lost(ex):
    def sizes():
        return {name: result.memory.parameters for name, result in ex.kept.items()}

    ex.keep("a")
    ex.keep("b")
    ex.set("*", "float16")
    full, half = sizes()["a"], ex.run().memory.parameters
    for action, details, after in [
        ("keep", {"name": "a"}, {"a": half, "b": full}),
        ("rename_kept", {"name": "a", "new_name": "b"}, {"b": half}),
        ("delete_kept", {"name": "b"}, {}),
    ]:
        before, question = sizes(), run_job(ex, action, **details)["keep"]
        assert (question["tone"], sizes()) == ("question", before)
        assert (run_job(ex, "confirm", outcome=question["id"]), sizes()) == ({}, after)


def test_kept_plans_are_renamed_in_place_and_deleted(ex):
    for name in "abc":
        ex.keep(name)
    ex.rename_kept("a", "z")
    ex.delete_kept("b")
    with pytest.raises(explorer.ExplorerError, match="already kept as 'c'"):
        ex.rename_kept("z", "c")
    with pytest.raises(explorer.ExplorerError, match="No plan is kept as 'b'"):
        ex.delete_kept("b")
    assert list(ex.kept) == ["z", "c"]


@pytest.mark.parametrize("name", ["blocks.{0}.act{1}", "a{0}.n{0}x{1}", "b{1}.n{0}.x"])
def test_code_takes_steps_in_proportion_to_the_layers(rng, name):
    def calls(count):
        paths = [name.format(n // 4, n % 4) for n in range(count)]
        loaded = Plan(dict.fromkeys(paths, "float32"))
        plan = loaded.updated({path: rng.choice(["float16", "bfloat16"]).item() for path in paths})
        with cProfile.Profile() as profile:
            as_code(plan, loaded, frozenset(paths[::3]))
        return pstats.Stats(profile).total_calls

    assert calls(1600) < 12 * calls(200)


def test_code_is_the_few_calls_that_made_the_plan(ex):
    calls = [
        "ex.reset()",
        'ex.set("*", "float16")',
        'ex.set("stage*.first.conv", "float_e5m6", weights="int4_g8", inputs="int8")',
        'ex.set("head", "float32")',
        "ex.calibrate(99.9)",
    ]
    exec("\n".join(calls), {"ex": ex})
    assert ex.code().splitlines() == calls


@pytest.mark.parametrize("upcasts", [(), ("b.0.x", "a")])
def test_code_rebuilds_any_plan(rng, upcasts):
    paths = [
        "a",
        "a.b",
        "w[0].q",
        "w[1].q",
        'say "*"\n',
        "*",
        *(f"b.{n}.{k}" for n in range(4) for k in "xy"),
    ]
    loaded = Plan(dict.fromkeys(paths, "float16"), upcasts=upcasts)
    for _ in range(30):
        plan = loaded
        for path in rng.choice(paths, 8).tolist():
            plan = plan.set(path, rng.choice(["float32", "float16", "int8", "tf32"]).item())
        pinned = set(rng.choice(paths, rng.integers(30)).tolist())
        exec(as_code(plan, loaded, pinned), {"ex": (holder := Holder(loaded))})
        assert (holder.plan, holder.pinned) == (plan, pinned)
