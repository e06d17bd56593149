"""A Result as one HTML file, which has no script and loads nothing from elsewhere."""

import base64
import os
import re
from collections.abc import Collection, Sequence
from html import escape
from pathlib import Path

from explorer.analysis.diagnostics.layer_result import LayerResult
from explorer.analysis.result import Result, format_bytes
from explorer.plan import serialization
from explorer.plan.plan import plan_to_json
from explorer.storage.destinations import Kind, starting_with
from explorer.ui import plots
from explorer.ui.appearance import format_drift, format_size
from explorer.ui.summary import cards_of, formats_of, is_refined

_STYLE = Path(__file__).with_name("report.css")
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_COLUMNS = ("Layer", "Precision", "Kind", "Shape", "Bytes", "Drift", "Own", "Largest", "Headroom")
_METHODS = """<p class="quiet">A refined layer was fitted to data: balanced with its inputs
(balance), rounded with compensation (gptq), or with its bias corrected (bias).</p>"""
_ROOT = re.compile(r"(?:(?<![\w/\\.:~-])(?:file://|~|\.\.|[A-Za-z]:|\\)?)[/\\](?=[^\s/\\])")
_FOLDERS = re.compile(r"(?:[^\s/\\]+[/\\]+(?=[^\s/\\]))*")

REPORT = Kind(
    "an earlier report",
    starting_with(
        rb'<!doctype html>\n<html lang="en">\n(<meta .*\n)+<title>[^<]*: precision report</title>'
    ),
)


def report_of(name: str, samples: int, result: Result, sources: Collection[Path] = ()) -> str:
    """Return the page, without the folders of ``sources``: the files of the model and its data."""
    folders = {str(folder) for source in sources for folder in source.parents}
    name, *notes = (_without_folders(text, folders) for text in (name, *result.notes))
    pictures = "".join(
        f'<img alt="{title}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'
        for title, png in zip(
            ("Drift by layer", "Memory by layer"), plots.render(result), strict=True
        )
    )
    rows = "\n".join(_row(path, layer) for path, layer in result.layers.items())
    count = f"{samples:,} sample{'s' * (samples != 1)}"
    context = f"{formats_of(result)}. Measured on {count}, on the {result.device}."
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(name)}: precision report</title>
<style>{_STYLE.read_text(encoding="utf-8")}</style>
<h1>{escape(name)}</h1>
<p class="quiet">{escape(context)}</p>
<div class="cards">{_cards(result)}</div>
{"".join(f'<p class="message">{escape(note)}</p>' for note in notes)}
<h2>Findings</h2>
{_findings(result)}
<div class="plots">{pictures}</div>
<h2>Layers</h2>
<p class="quiet">Drift is the relative error against the reference. A layer's own error is what it
adds when it is fed the reference's values. Headroom is how many times its values could grow.</p>
{_METHODS * is_refined(result.plan)}
<table><thead>{_cells("th", _COLUMNS)}</thead><tbody>
{rows}
</tbody></table>
<details><summary>The plan, to save as plan.json</summary>
<pre>{escape(serialization.to_text(plan_to_json(result.plan)))}</pre></details>
</html>
"""


def _without_folders(text: str, known: Collection[str]) -> str:
    """Cut each absolute path in a text down to its last name."""
    kept, start = [], 0
    while root := _ROOT.search(text, start):
        kept.append(text[start : root.start()])
        start = root.end()
        # Only the disk can tell a space in a folder's name from the end of the path.
        for slash in re.compile(r"[/\\](?=\S)").finditer(text, start):
            folder = text[root.start() : slash.start()]
            if folder not in known and not os.path.isdir(os.path.expanduser(folder)):
                break
            start = slash.end()
        start = rest.end() if (rest := _FOLDERS.match(text, start)) else start
    return "".join(kept) + text[start:]


def _cards(result: Result) -> str:
    """Return the headline figures, without the time of the rerun."""
    return "".join(
        f'<div class="{"bad" * card.bad}"><span>{escape(card.title)}</span>'
        f"<b>{escape(card.value)}</b><span>{escape(card.detail)}</span></div>"
        for card in cards_of(result)
        if card.key != "time"
    )


def _findings(result: Result) -> str:
    lines = [
        f'<p class="message{" bad" * (not each.harmless)}">{escape(each.message)}</p>'
        for each in result.findings
    ]
    return "\n".join(lines) or "<p>None: nothing overflows or vanishes on these inputs.</p>"


def _row(path: str, layer: LayerResult) -> str:
    figures = (
        format_bytes(layer.bytes) if layer.bytes else "",
        *(format_drift(x) if layer.measured else "unmeasured" for x in (layer.drift, layer.own)),
        format_size(layer.absmax),
        "> 1e6" if layer.headroom >= 1e6 else format_size(layer.headroom),
    )
    refined = f", refined ({', '.join(layer.refined)})" if layer.refined else ""
    texts = (
        path,
        f"{layer.effective}{refined}",
        layer.kind,
        "×".join(map(str, layer.shape)),
        *figures,
    )
    return _cells("td", texts, ' class="bad"' * bool(layer.overflows))


def _cells(tag: str, texts: Sequence[str], attributes: str = "") -> str:
    return f"<tr{attributes}>{''.join(f'<{tag}>{escape(text)}</{tag}>' for text in texts)}</tr>"
