"""What the figures share: grey on a clear ground, which suits light and dark pages alike."""

import io
import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.ticker import NullLocator

from explorer.ui.appearance import GREY

INCHES = (4.4, 2.1)
MARGINS: dict[str, Any] = {"left": 0.135, "right": 0.99, "bottom": 0.11, "top": 0.87}
UNMEASURED = "#b8860b"
_DPI = 200  # Twice the size at which it is shown, for sharp text.


class Plot(Figure):
    """A Figure that a notebook can show without pyplot."""

    def __init__(self, inches: tuple[float, float] = INCHES) -> None:
        super().__init__(inches)
        self.set_layout_engine("none")  # Whatever the user's matplotlibrc says.

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return png_of(self), {"width": round(self.get_figwidth() * 130)}


def png_of(figure: Figure) -> bytes:
    stream = io.BytesIO()
    # A name may be in any script. The filter stays, since `catch_warnings` is not for threads.
    warnings.filterwarnings("ignore", "Glyph .* missing", module=__name__)
    figure.savefig(stream, format="png", dpi=_DPI, bbox_inches=figure.bbox_inches, transparent=True)
    return stream.getvalue()


def write(on: FigureBase | Axes, x: float, y: float, text: str, **style: Any) -> None:
    """Write grey text, which is never parsed as mathematics."""
    on.text(x, y, text, **{"color": GREY, "size": 7, "parse_math": False, **style})


def titled(figure: FigureBase, title: str) -> None:
    write(figure, 0.005, 0.97, title, va="top", size=8.5, weight="bold")


def style_axes(axes: Axes) -> None:
    axes.tick_params(colors=GREY, labelsize=7, length=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)


def drift_axis(axes: Axes, drifts: np.ndarray) -> tuple[float, float]:
    """Make y logarithmic, and return the heights at which to show 0 and infinity."""
    exponents = np.log10(drifts[np.isfinite(drifts) & (drifts > 0)])
    exponents = exponents if exponents.size else np.array([-6, -2])
    low, high = math.floor(exponents.min()), math.floor(exponents.max()) + 1
    margin = 0.08 * (high - low)
    axes.set_yscale("log")
    axes.set_ylim(10 ** max(low - 2 * margin, -301), 10 ** min(high + 2 * margin, 301))
    ticks = range(low, high + 1, math.ceil((high - low) / 5))
    axes.set_yticks([10.0**tick for tick in ticks], [f"1e{tick}" for tick in ticks])
    axes.yaxis.set_minor_locator(NullLocator())
    return 10 ** max(low - 1.3 * margin, -300), 10 ** min(high + margin, 300)


def legend(figure: FigureBase, handles: Sequence[Any], *, top: float = 1) -> None:
    if handles:
        figure.legend(
            handles=handles,
            loc="upper right",
            bbox_to_anchor=(1, top),
            ncols=min(len(handles), 4),
            frameon=False,
            fontsize=7,
            labelcolor=GREY,
            handlelength=0.9,
            handletextpad=0.3,
            columnspacing=0.8,
            labelspacing=0.1,
            borderaxespad=0.2,
        )
