"""The lens as a table for the terminal, and as a picture. Both have a row for each position."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from rich.table import Table

from looped_common.plots import as_text, new_figure
from looped_common.tables import Bold, terminal_table
from pipeline.analyze.lens import TABLE, Prediction

_MOST_ROWS, _MOST_COLUMNS = 64, 16
_LONGEST_NAME, _CELL_WIDTH = 12, 21
_WORST_RANK = 1000  # later ranks share one colour
_SIGNS = {" ": "␣", "\n": "↵", "\t": "⇥"}


def visible(token: str | None) -> str:
    """Spaces at the ends and control characters become signs, so that no token can move a terminal's cursor."""
    inner = (token or "").strip(" ")
    before, _, after = token.partition(inner) if token and inner else (token or "", "", "")
    chars = (char if char.isprintable() else _SIGNS.get(char, ascii(char)[1:-1]) for char in inner)
    text = _SIGNS[" "] * len(before) + "".join(chars) + _SIGNS[" "] * len(after)
    return text if len(text) <= _LONGEST_NAME else text[: _LONGEST_NAME - 1] + "…"


def _grid(found: Sequence[Prediction], columns: int) -> tuple[list[list[Prediction]], str]:
    """The last positions, at evenly spaced loop counts, and a note if that leaves any out."""
    rows = defaultdict(list)
    for each in found:
        rows[each.position].append(each)
    kept = np.unique(np.linspace(0, found[-1].loops - 1, max(columns, 2)).round().astype(int))
    grid = [[row[index] for index in kept] for row in [*rows.values()][-_MOST_ROWS:]]
    return grid, "" if len(grid) * len(kept) == len(found) else f" Some positions or loops are only in {TABLE}."


def _percent(each: Prediction) -> str:
    return f"{each.top_probability:.0%}" + (f" #{each.target_rank}" if each.target_rank else "")


def lens_table(found: Sequence[Prediction], width: int) -> tuple[Table, str]:
    """The table, and how to read it."""
    grid, cut = _grid(found, (width - 2 * _LONGEST_NAME - 10) // _CELL_WIDTH)
    rows = []
    for row in grid:
        cells = [
            (Bold if each.target_rank == 1 else str)(f"{visible(each.top_token)} {_percent(each)}") for each in row
        ]
        rows.append([row[0].position, visible(row[0].token), visible(row[0].target_token), *cells])
    table = terminal_table(["at", "token", "target", *(f"loop {each.loops}" for each in grid[0])], rows, ["at"])
    return table, f"Each cell has the top token, its probability, and the target's rank.{cut}"


def draw_lens(found: Sequence[Prediction], horizon: int) -> Figure:
    grid, cut = _grid(found, _MOST_COLUMNS)
    names = [visible(each.top_token) for row in grid for each in row]
    cell = max(0.72, 0.2 + 0.075 * max(map(len, names)))
    figure, (panel,) = new_figure(size=(max(3 + cell * len(grid[0]), 7), 1.5 + 0.47 * len(grid)))
    ranks = np.array([[each.target_rank or np.nan for each in row] for row in grid])
    scale = LogNorm(1, np.clip(np.nanmax(ranks, initial=1), 5, _WORST_RANK), clip=True)
    image = panel.pcolormesh(ranks, norm=scale, cmap="viridis_r", edgecolors="white", linewidth=1)
    for (y, x), rank in np.ndenumerate(ranks):
        each = grid[y][x]
        style = {"ha": "center", "va": "center", "color": "white" if rank == rank and scale(rank) > 0.45 else "black"}
        panel.text(x + 0.5, y + 0.25, as_text(visible(each.top_token)), size=9, weight="bold", **style)  # type: ignore[arg-type]
        panel.text(x + 0.5, y + 0.56, _percent(each), size=7, **style)  # type: ignore[arg-type]
        panel.text(x + 0.5, y + 0.82, "" if each.kl is None else f"Δ {each.kl:.2f}", size=6.5, **style)  # type: ignore[arg-type]
    labels = [" → ".join(map(visible, filter(None, (row[0].token, row[0].target_token)))) for row in grid]
    panel.set_yticks(np.arange(len(grid)) + 0.5, map(as_text, labels), size=9)
    counts = [f"{each.loops} (K)" if each.loops == horizon else str(each.loops) for each in grid[0]]
    panel.set_xticks(np.arange(len(counts)) + 0.5, counts, size=9)
    panel.set(xlabel="Loops", ylabel="Token → target", ylim=(len(grid), 0))
    panel.xaxis.set(ticks_position="top", label_position="top")
    panel.tick_params(length=0)
    panel.spines[:].set_visible(False)
    panel.grid(False)
    ticks = [tick for tick in (1, 2, 5, 10, 100, 1000) if tick <= (scale.vmax or 1)]
    bar = figure.colorbar(
        image, label="The target's rank", ticks=ticks, format="%d", pad=0.015, shrink=min(1, 6 / len(grid)), aspect=15
    )
    bar.minorticks_off()
    legend = "A cell has the top token, its probability, the target's rank (#),\n"
    legend += "and the KL divergence from one loop before (Δ)."
    figure.supxlabel(legend + cut, size=8, color="0.3")
    return figure
