import copy
import json
import pickle

import ml_dtypes
import numpy as np
import pytest

from explorer import ExplorerError, Plan, Precision
from tests.support import DATA

PATHS = ["stem", "block.1.dense", "block.1.Add", "block.10.dense", "odd[0]", "head.dense"]
PLAN = Plan(dict.fromkeys(PATHS, "float32"))


def halved(plan):
    return [path for path, precision in plan.items() if str(precision.dtype) == "float16"]


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("float16", ["fp16", "half", " FP16 ", np.float16, np.dtype("f2"), "torch.float16"]),
        ("bfloat16", ["BF16", ml_dtypes.bfloat16]),
        ("float32", ["fp32", "single", np.float32]),
        ("float64", ["double", np.float64, float]),
    ],
)
def test_usual_spellings_name_one_format(name, spellings):
    assert {str(Precision(spelling).dtype) for spelling in spellings} == {name}


@pytest.mark.parametrize("spelling", ["float61", "int32", np.int64, None, 16, "float", dict])
def test_unknown_dtype_lists_the_known_ones(spelling):
    with pytest.raises(ExplorerError, match="float64, float32, float16 or bfloat16"):
        PLAN.set("stem", spelling)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("stem", ["stem"]),
        ("block.1", ["block.1.dense", "block.1.Add"]),
        ("*.dense", ["block.1.dense", "block.10.dense", "head.dense"]),
        ("block.?", ["block.1.dense", "block.1.Add"]),
        ("odd[0]", ["odd[0]"]),
        ("*", PATHS),
    ],
)
def test_pattern_selects_layers_and_leaves_the_plan_alone(pattern, expected):
    assert halved(PLAN.set(pattern, "float16")) == expected
    assert not halved(PLAN)


def test_typo_is_an_error_with_the_nearest_name():
    with pytest.raises(ExplorerError, match=r"matches none of the 6 layers.*'head\.dense'"):
        PLAN.set("head.dnese", "float16")
    with pytest.raises(KeyError, match="container"):
        PLAN["block.1"]


def test_later_entries_of_a_written_plan_win():
    assert halved(PLAN.updated({"block": "float16", "*.Add": "float32"})) == PATHS[1:4:2]


def test_plan_survives_saving_copying_and_pickling(tmp_path):
    plan = Plan(PLAN.set("block", "bf16"), upcasts=["stem"])
    plan.save(tmp_path / "plan.json")
    copies = (
        Plan.load(tmp_path / "plan.json"),
        copy.deepcopy(plan),
        pickle.loads(pickle.dumps(plan)),
    )
    assert {plan, *copies} == {plan}
    assert plan != Plan(plan)


def test_plan_of_version_1_opens():
    plan = Plan.load(DATA / "plan-v1.json")
    assert dict(plan) == {"dense": Precision("bfloat16"), "norm": Precision("float16")}
    assert plan.upcasts == {"norm"}


HEAD = '{"format": "precision-explorer-plan", "version": 1, '


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEAD, "not a plan in JSON"),
        ("[]", "is not a plan"),
        (HEAD.replace("1", "2") + '"layers": {}}', "version 2.*Upgrade"),
        (HEAD + '"layer": {}}', "unknown key 'layer'"),
        (HEAD + '"layers": {"a": "fp16", "a": "fp32"}}', "'a' is given 2 times"),
        (HEAD + '"layers": {"a": "flaot16"}}', "'a'.*Did you mean 'float16'"),
    ],
)
def test_bad_plan_file_names_its_fault(tmp_path, text, cause):
    (tmp_path / "plan.json").write_text(text)
    with pytest.raises(ExplorerError, match=cause):
        Plan.load(tmp_path / "plan.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_plan_saved_by_windows_tools_opens(tmp_path, encoding):
    text = json.dumps(json.loads(HEAD + '"layers": {"é": "fp16"}}'), indent=1, ensure_ascii=False)
    (tmp_path / "plan.json").write_text(text, encoding, newline="\r\n")
    assert halved(Plan.load(tmp_path / "plan.json")) == ["é"]
