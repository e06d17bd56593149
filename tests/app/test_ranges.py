"""With int8 inputs, a Result's plan has ranges that the plan in force may lack."""

import pytest

from tests.app.support import click, exported, run_job, shown


@pytest.fixture
def view(ex):
    view = shown(ex)
    ex.set("*", weights="int8", inputs="int8")
    ex.keep("widest")
    ex.wait()
    return view


def current_points(view):
    return [point for points in view.frontier.values() for point in points if point["current"]]


def test_plan_with_another_percentile_is_another_plan(ex, view, tmp_path):
    path = tmp_path / "m.json"
    assert not exported(ex, path)["earlier"]
    assert view.kept["widest"]["current"]
    (widest,) = current_points(view)

    ex.calibrate(90)
    ex.wait()
    assert not view.kept["widest"]["current"]
    assert view.outcomes[str(path)]["earlier"]
    (clipped,) = current_points(view)
    assert clipped["error"] == ex.run().drift != widest["error"]
    assert run_job(ex, "keep", name="widest")["keep"]["tone"] == "question"

    click(view, "apply", key=widest["key"])
    ex.wait()
    assert ex.run().drift == widest["error"]
    assert view.kept["widest"]["current"]
    assert not view.outcomes[str(path)]["earlier"]


def test_restoring_the_plan_in_force_is_no_step(ex, view):
    click(view, "restore", name="widest")
    ex.plan = ex.plan
    click(view, "undo")
    assert not view.plan["can_undo"]


def test_ranges_that_no_layer_needs_leave_nothing_to_reset(ex, view):
    click(view, "reset")
    click(view, "restore", name="widest")
    for field in ("weights", "inputs"):
        assert view.plan["can_reset"]
        click(view, "set", layers=list(range(len(ex.layers))), field=field, value=None)
    assert not view.plan["can_reset"]
