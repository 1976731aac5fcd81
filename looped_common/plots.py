"""One look for every picture. Figures are made without pyplot, so no display or global state is involved."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from looped_common.files import atomic_file
from looped_common.progress import warn

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "osD^v"
_FONT = "DejaVu Sans"
DPI = 150
HORIZON: dict[str, Any] = {"color": "0.35", "linestyle": "--", "linewidth": 0.9}


def new_figure(columns: int = 1, rows: int = 1, size: tuple[float, float] = (5.6, 3.8)) -> tuple[Figure, list[Axes]]:
    """A grid of panels, each `size` inches."""
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False).flat)
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25, linewidth=0.6)
    return figure, panels


def line_style(index: int) -> dict[str, object]:
    """Keyword arguments for the `index`th line, from 35 distinct styles."""
    colour, marker = _COLOURS[index % len(_COLOURS)], _MARKERS[index % len(_MARKERS)]
    return {"color": colour, "marker": marker, "markersize": 3.5, "linewidth": 1.5}


def as_text(name: str) -> str:
    """A user's name for something, escaped so that matplotlib neither reads maths in it nor hides it for a `_`."""
    return ("\N{ZERO WIDTH SPACE}" if name.startswith("_") else "") + name.replace("$", r"\$")


def mark_horizon(panel: Axes, x: float, label: str = "K") -> None:
    """Draw the training horizon and shade the extrapolation beyond it. Call it after plotting."""
    left, right = panel.get_xlim()
    panel.axvline(x, **HORIZON)
    panel.axvspan(x, max(right, x), color="0.5", alpha=0.08, linewidth=0)
    panel.annotate(label, (x, 1), xycoords=("data", "axes fraction"), ha="center", va="bottom", color="0.35", size=8)
    panel.set_xlim(left, max(right, x))


def save_figure(figure: Figure, path: Path) -> None:
    for text in figure.findobj(Text):
        if not text.get_text().isascii():
            fonts = (_font_with(char) for char in text.get_text() if char.isprintable())
            text.set_fontfamily(list(dict.fromkeys([_FONT, *filter(None, fonts)])))
            if caution := font_warning(text.get_text()):
                _warn_once(caution)
    with atomic_file(path) as temporary, quiet_about_glyphs():
        figure.savefig(temporary, format=path.suffix[1:], dpi=DPI)


@contextmanager
def quiet_about_glyphs() -> Iterator[None]:
    """Silence matplotlib's repeated warnings of missing characters. `font_warning` says the same once."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font|Matplotlib currently does not support")
        yield


def font_warning(text: str) -> str:
    """A warning of the characters that no font has. Empty if figures can show all of `text`."""
    if not (missing := "".join(dict.fromkeys(char for char in text if char.isprintable() and not _font_with(char)))):
        return ""
    return f"No font here has '{missing}', so figures show boxes instead; install one, such as fonts-noto-cjk."


@cache
def _font_with(char: str) -> str | None:
    """The usual font if it has this character, and else any installed one that does."""
    if font_manager.get_font(font_manager.findfont(_FONT)).get_char_index(ord(char)):
        return _FONT
    # matplotlib's own list is cached, and misses a font that was installed later.
    for path in sorted(font_manager.findSystemFonts(), key=lambda path: ("Regular" not in path, path)):
        with suppress(OSError, RuntimeError):  # matplotlib cannot read every kind of font, such as bitmap emoji
            if (font := font_manager.get_font(path)).get_char_index(ord(char)):
                _register(path)
                return font.family_name
    return None


_register, _warn_once = cache(font_manager.fontManager.addfont), cache(warn)
