"""The table of layers that a notebook shows while a model's reference is still running."""

import contextlib
import contextvars
import html
import threading
from collections.abc import Iterator
from typing import Any

from explorer.analysis.diagnostics.diagnose import kind_of
from explorer.analysis.memory import bytes_by_layer
from explorer.analysis.result import format_bytes
from explorer.graph.graph import Graph
from explorer.progress import is_in_a_cell
from explorer.runtime.compile import compile_formats

_DELAY = 0.5  # Seconds. A table that lasts less would only flash.
_MOST_ROWS = 2000
_HEADINGS = "Layer", "Kind", "Format", "Parameters"


@contextlib.contextmanager
def previewing(name: str, graph: Graph) -> Iterator[None]:
    if not is_in_a_cell():
        yield
        return
    from IPython.display import display

    shown: list[Any] = []

    def show() -> None:
        shown.append(display({"text/html": table_of(name, graph)}, raw=True, display_id=True))

    # ipykernel finds the cell that an output belongs to in the context.
    timer = threading.Timer(_DELAY, contextvars.copy_context().run, [show])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        for handle in shown:
            handle.update({}, raw=True)


def table_of(name: str, graph: Graph) -> str:
    sizes = bytes_by_layer(compile_formats(graph, graph.plan))
    rows = [
        (
            path,
            kind_of([graph.nodes[index].op for index in indices]),
            str(graph.plan[path]),
            format_bytes(sizes[path]) if sizes[path] else "",
        )
        for path, indices in list(graph.layers.items())[:_MOST_ROWS]
    ]
    body = "".join(_row("td", each) for each in rows)
    return (
        f'<div class="pe-preview"><p><b>{html.escape(name)}</b> has {len(graph.layers):,} layers '
        f"and {format_bytes(sum(sizes.values()))} of parameters. Its figures follow.</p>"
        '<div style="max-height: 20em; overflow: auto">'
        f"<table><thead>{_row('th', _HEADINGS)}</thead><tbody>{body}</tbody></table></div></div>"
    )


def _row(tag: str, cells: tuple[str, ...]) -> str:
    start = f'<{tag} style="text-align: left">'
    return f"<tr>{''.join(f'{start}{html.escape(each)}</{tag}>' for each in cells)}</tr>"
