"""Run ONNX's node test cases, and write the counts and the lists of operators into the manual.

From the repository's root: python -m scripts.onnx_support
"""

import textwrap
from collections import Counter
from pathlib import Path

import onnx

from explorer.devices import CPU
from explorer.importers.onnx.contrib import EXPANSIONS
from explorer.importers.onnx.support import is_supported
from tests.conformance import DISPUTED, PASSED, REFUSED, all_cases, is_counted, outcome

DOCS = Path(__file__).resolve().parents[1] / "docs"
MARK = "<!-- scripts/onnx_support.py writes everything below. -->\n"


def conformance() -> str:
    cases = [case for case in all_cases() if is_counted(case)]
    counts = Counter(outcome(case, CPU) for case in cases)
    return f"""
| Node test cases of onnx {onnx.__version__}, on the CPU | Count |
| --- | ---: |
| All | {len(all_cases()):,} |
| Without string, training, random, optional and image-decoding operators | {len(cases):,} |
| Passed | {counts[PASSED]:,} ({counts[PASSED] / len(cases):.1%}) |
| Refused by name | {counts[REFUSED]:,} |
| Disputed | {counts[DISPUTED]:,} |
"""


def operators() -> str:
    names = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})
    supported = [name for name in names if is_supported(name)]
    unsupported = [name for name in names if not is_supported(name)]
    runtimes = sorted(op for _, op in EXPANSIONS)
    return f"""
## Operators that are not supported ({len(unsupported)})

{textwrap.fill(", ".join(unsupported), 100)}

## Operators that are supported ({len(supported)})

{textwrap.fill(", ".join(supported), 100)}

## ONNX Runtime's operators that are supported ({len(runtimes)})

{textwrap.fill(", ".join(runtimes), 100)}
"""


if __name__ == "__main__":
    for name, text in {"measurements.md": conformance(), "onnx.md": operators()}.items():
        page = DOCS / name
        page.write_text(page.read_text().partition(MARK)[0] + MARK + text)
