"""The widget as one picture, which a saved notebook shows where there is no kernel."""

import textwrap

from explorer.analysis.result import Result
from explorer.ui.appearance import ALARM, GREY
from explorer.ui.plots.canvas import INCHES, Plot, write
from explorer.ui.plots.layers import draw_drift, draw_memory
from explorer.ui.summary import cards_of, formats_of

_TITLE, _CARDS, _LINE = 0.24, 0.55, 0.14  # Heights, in inches.
_CHARACTERS = 160  # That fit on a line.
_FINDINGS = 3


def snapshot_figure(name: str, result: Result) -> Plot:
    cards = [card for card in cards_of(result) if card.key != "time"]
    harmful = [each.message for each in result.findings if not each.harmless]
    if len(harmful) > _FINDINGS:
        harmful[_FINDINGS:] = [f"And {len(harmful) - _FINDINGS} more findings."]
    remarks = [(f"Layers: {formats_of(result)}.", GREY)]
    remarks += [(text, ALARM) for text in harmful]
    remarks += [(note, GREY) for note in result.notes]
    lines = [
        (line, colour) for text, colour in remarks for line in textwrap.wrap(text, _CHARACTERS)
    ]

    heading = _TITLE + _CARDS + _LINE * (len(lines) + 0.5)
    figure = Plot((2 * INCHES[0], heading + INCHES[1]))
    grid = figure.add_gridspec(2, 2, height_ratios=(heading, INCHES[1]))
    top = figure.add_subfigure(grid[0, :], frameon=False)

    def put(x: float, inches: float, text: str, **style: object) -> None:
        write(top, 0.003 + x, 1 - (_TITLE + inches) / heading, text, **style)

    put(0, -0.08, name, size=10, weight="bold")
    for place, card in enumerate(cards):
        x, colour = place / len(cards), ALARM if card.bad else GREY
        put(x, 0.12, card.title)
        put(x, 0.31, card.value, size=12, weight="bold", color=colour)
        put(x, 0.44, card.detail)
    for place, (line, colour) in enumerate(lines, 1):
        put(0, _CARDS + _LINE * (place - 0.3), line, color=colour)
    draw_drift(figure.add_subfigure(grid[1, 0], frameon=False), result)
    draw_memory(figure.add_subfigure(grid[1, 1], frameon=False), result)
    return figure
