import copy
import fnmatch
import json
import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from explorer import ExplorerError, Plan, Precision
from explorer.plan import patterns
from explorer.plan import serialization as plan_json
from explorer.plan.shared_list import SharedList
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
        (HEAD.replace("1", "3") + '"layers": {}}', "version 3.*Upgrade"),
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


@pytest.mark.parametrize("depth", [17, 500, 10**6])
def test_deeply_nested_plan_is_refused(tmp_path, depth):
    nest = "[" * (depth - 2) + "]" * (depth - 2)
    (tmp_path / "plan.json").write_text(HEAD + '"layers": {"a": ' + nest + "}}")
    with pytest.raises(ExplorerError, match="more than 16 levels"):
        Plan.load(tmp_path / "plan.json")


def test_huge_plan_is_neither_read_nor_written(tmp_path, monkeypatch):
    with (tmp_path / "plan.json").open("w") as file:
        file.truncate(2**40)
    with pytest.raises(ExplorerError, match="over 16 MiB"):
        Plan.load(tmp_path / "plan.json")
    with pytest.raises(ExplorerError, match="at most 1,000 characters"):
        PLAN.set("*" * 1001, "float16")
    monkeypatch.setattr(plan_json, "LARGEST_FILE", 100)
    with pytest.raises(ExplorerError, match="the limit"):
        PLAN.save(tmp_path / "other.json")


def texts(*pieces):
    return st.lists(st.sampled_from(pieces), min_size=1, max_size=5).map("".join)


NAMES = ("a", "b", "1", "2", ".", ".", "_", "é")
QUICK = settings(derandomize=True, deadline=None, database=None, max_examples=150)


@QUICK
@given(st.lists(texts(*NAMES), unique=True), st.lists(texts(*NAMES, "*", "*", "?", "[ab]", "[!1]")))
def test_index_selects_what_fnmatch_does(paths, globs):
    plan = Plan(dict.fromkeys(paths, "float32"))
    for glob in [*globs, *(f"*{path[1:]}" for path in paths), *(f"{p[:-1]}?" for p in paths)]:
        want = [p for p in paths if any(fnmatch.fnmatchcase(p, g) for g in (glob, f"{glob}.*"))]
        if want:
            assert plan.select(glob) == ([glob] if glob in paths else want)
        else:
            with pytest.raises(ExplorerError, match="matches none"):
                plan.select(glob)


@pytest.mark.parametrize("length", [0, 1, 32, 33, 1024, 1025])
def test_shared_list_behaves_as_a_list(length, rng):
    first, want = SharedList(range(length)), list(range(length))
    changed = first
    for _ in range(5):
        changes = {int(i): int(rng.integers(3)) for i in rng.permutation(length)[:9]}
        changed = changed.replaced(changes)
        want = [changes.get(index, item) for index, item in enumerate(want)]
        assert list(changed) == [changed[index] for index in range(length)] == want
        assert list(changed.differences(first)) == [i for i, x in enumerate(want) if x != i]
    assert list(first) == list(range(length))


def test_plans_compare_by_content_however_they_were_made():
    loaded = Plan(PLAN, upcasts=["stem"])
    changed = loaded.set("stem", "float32").set("head", "float16")
    rebuilt = Plan(dict(reversed(list(changed.items()))))
    assert (changed, hash(changed), changed.upcasts) == (rebuilt, hash(rebuilt), frozenset())
    assert (
        changed.differences(loaded) == rebuilt.differences(loaded)[::-1] == ["stem", "head.dense"]
    )
    assert loaded.upcasts == {"stem"}


def blocks(count):
    return Plan({f"blocks.{i}.{name}": "float32" for i in range(count) for name in ("fc", "act")})


def test_a_pattern_for_each_block_does_not_search_every_layer(monkeypatch):
    tried, covers = [], patterns.covers
    monkeypatch.setattr(patterns, "covers", lambda *pair: tried.append(pair) or covers(*pair))
    plan = blocks(500).updated({f"*.{i}.f*": "float16" for i in range(500)})
    for i in range(500):
        plan = plan.set(f"blocks.{i}", "int8")
    assert (len(halved(plan)), len(tried)) == (500, 1000)


def test_each_version_of_a_plan_takes_little_memory():
    def bytes_for_100_versions(plan):
        versions, paths = [Plan(plan, upcasts=plan)], list(plan)[:100]
        tracemalloc.start()
        for path in paths:
            versions.append(versions[-1].set(path, "float16"))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert bytes_for_100_versions(blocks(2000)) < 2 * bytes_for_100_versions(blocks(50))
