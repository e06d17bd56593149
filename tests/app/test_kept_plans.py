"""Plans under a name, and as code."""

import pytest

import explorer
from explorer import Plan
from explorer.precision.plan_code import as_code
from tests.app.support import click, shown


class Holder:
    """Takes the calls that the code makes, without a model."""

    def __init__(self, loaded):
        self.loaded = loaded

    def reset(self):
        self.plan = self.loaded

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
    assert {name: each["current"] for name, each in view.kept.items()} == {
        "half": False,
        "small": True,
    }
    assert ex.kept["half"].memory.parameters > ex.kept["small"].memory.parameters
    click(view, "restore", name="half")
    assert ex.plan == half
    with pytest.raises(explorer.ExplorerError, match="under a name"):
        ex.keep(" ")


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
        exec(as_code(plan, loaded), {"ex": (holder := Holder(loaded))})
        assert holder.plan == plan
