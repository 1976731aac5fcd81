"""The lens as a table for the terminal, and as a picture. Both have a row for each position."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from rich.cells import cell_len
from rich.table import Table

from looped_common.plots import Axis, Cell, Colours, Figure, Panel
from looped_common.tables import Bold, terminal_table
from pipeline.analyze.lens import TABLE, Prediction

_MOST_ROWS, _MOST_COLUMNS = 64, 16
_LONGEST_NAME = 12
_WORST_RANK = 1000  # later ranks share one colour
_SPACE = "·"


def visible(token: str | None) -> str:
    """Spaces at the ends and control characters become signs, so that no token can move a terminal's cursor."""
    inner = (token or "").strip(" ")
    before, _, after = token.partition(inner) if token and inner else (token or "", "", "")
    chars = (char if char.isprintable() else ascii(char)[1:-1] for char in inner)
    text = _SPACE * len(before) + "".join(chars) + _SPACE * len(after)
    return text if len(text) <= _LONGEST_NAME else text[: _LONGEST_NAME - 1] + "…"


def _grid(found: Sequence[Prediction], columns: int) -> tuple[list[list[Prediction]], str]:
    """The last positions, at evenly spaced loop counts, and a note if that leaves any out."""
    rows = defaultdict(list)
    for each in found:
        rows[each.position].append(each)
    kept = np.unique(np.linspace(0, found[-1].loops - 1, max(columns, 2)).round().astype(int))
    grid = [[row[index] for index in kept] for row in [*rows.values()][-_MOST_ROWS:]]
    return grid, "" if len(grid) * len(kept) == len(
        found
    ) else f" Some positions or loops are only in {TABLE}, which --out writes."


def _percent(each: Prediction) -> str:
    return f"{each.top_probability:.0%}" + (f" #{each.target_rank}" if each.target_rank else "")


def lens_table(found: Sequence[Prediction], width: int) -> tuple[Table, str]:
    """The table, and how to read it."""
    names = sum(max(6, *(cell_len(visible(getattr(each, key))) for each in found)) for key in ("token", "target_token"))
    cell = 2 + max(7, *(cell_len(f"{visible(each.top_token)} {_percent(each)}") for each in found))
    grid, cut = _grid(found, (width - names - 8) // cell)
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
    width = max(58, 12 + 6 * max(len(visible(each.top_token)) for row in grid for each in row))
    counts = [f"{each.loops} (K)" if each.loops == horizon else str(each.loops) for each in grid[0]]
    # On two lines, so that right-to-left text cannot swap them.
    tokens = ["\n→ ".join(map(visible, filter(None, (row[0].token, row[0].target_token)))) for row in grid]
    x = Axis("Loops", (-0.5, len(counts) - 0.5), ticks=dict(enumerate(counts)))
    y = Axis("Token → target", (-0.5, len(grid) - 0.5), is_reversed=True, ticks=dict(enumerate(tokens)))
    panel, cells = Panel(x, y, size=(width * len(counts), 40 * len(grid))), []
    for at, row in enumerate(grid):
        for column, each in enumerate(row):
            lines = [visible(each.top_token), _percent(each), "" if each.kl is None else f"Δ {each.kl:.2f}"]
            cells.append(Cell((column - 0.49, column + 0.49), (at - 0.48, at + 0.48), each.target_rank, {}, lines))
    worst = min(max(5, *(cell.value or 1 for cell in cells)), _WORST_RANK)
    if 2 * sum(row[0].target_rank is not None for row in grid) >= len(grid):
        panel.cells(cells, Colours("The target's rank", 1, worst, is_log=True, low_is_bright=True))
    else:  # a generated item may have a label only at its end
        sure = (100 * each.top_probability for row in grid for each in row)
        cells = [cell._replace(value=value) for cell, value in zip(cells, sure, strict=True)]
        panel.cells(cells, Colours("The top token's probability (%)", 0, 100, "blues"))
    legend = "A cell has the top token, its probability, the target's rank (#),"
    return Figure([panel], notes=[f"{legend} and the KL divergence from one loop before (Δ).{cut}"])
