"""ONNX's own node test cases. Each one is either right or refused by name."""

import functools
import re
from collections import Counter

import onnx
import pytest

from explorer.devices import CPU
from explorer.importers.onnx.support import is_supported
from explorer.ops import find_operator
from tests.conformance import PASSED, all_cases, is_counted, nodes_of, outcome

OPERATORS = sorted(
    {s.name for s in onnx.defs.get_all_schemas() if not s.domain and is_supported(s.name)}
    - {
        "Bernoulli",
        "Multinomial",
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
    }
)


@functools.cache
def outcome_of(position, backend):
    case = all_cases()[position]
    # Those that draw expect the numbers of NumPy's old generator: see test_draws.py.
    draws = re.search(r"bernoulli|random|multinomial|training_dropout(?!_zero)", case.name)
    return None if draws else outcome(case, backend)


@functools.cache
def positions_by_operator():
    grouped = {}
    for position, case in enumerate(all_cases()):
        for op in {node.op_type for node in nodes_of(case.model.graph)}:
            grouped.setdefault(op, []).append(position)
    return grouped


# Their cases have sequences for inputs or outputs, or there are none: see test_sequences.py.
@pytest.mark.parametrize(
    "op", [op for op in OPERATORS if "Sequence" not in op or op == "ReverseSequence"]
)
def test_operator_passes_onnx_node_cases(op, backend):
    assert PASSED in [outcome_of(position, backend) for position in positions_by_operator()[op]]


@pytest.mark.parametrize(
    "op", [op for op in OPERATORS if (found := find_operator(op)) and found.fused]
)
@pytest.mark.usefixtures("fusing")
def test_fused_kernel_passes_the_same_cases(op):
    """A GPU always takes its kernels, and the CPU only for tensors larger than these."""
    positions = [
        p for p in positions_by_operator()[op] if len(all_cases()[p].model.graph.node) == 1
    ]
    assert PASSED in [outcome(all_cases()[position], CPU) for position in positions]


def test_no_case_is_wrong_and_nine_in_ten_pass(backend):
    outcomes = [outcome_of(position, backend) for position in range(len(all_cases()))]
    counts = Counter(o for o, case in zip(outcomes, all_cases(), strict=True) if is_counted(case))
    assert counts.total() > 0.95 * len(outcomes)
    assert counts[PASSED] >= 0.9 * counts.total(), counts
