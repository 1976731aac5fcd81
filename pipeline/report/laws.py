"""The fits of a study's arms, as tables and a figure."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from looped_common.intervals import Estimate
from looped_common.plots import SHAPES, Axis, Figure, Panel, Point, series_style
from looped_common.progress import format_count
from pipeline.report import fits
from pipeline.report.arms import Arm, Caveats, commonest, having
from pipeline.report.figures import Picture
from pipeline.report.formats import ARM, Cell, Column, Table
from pipeline.report.measures import LOSS
from pipeline.report.tables import scheme

_UNPINNED = "not pinned down"
_MEANINGS = {
    "phi": (
        "φ",
        "What a loop is worth: r loops count as r^φ cores, so 1 is as much as new layers, and 0 nothing",
    ),
    "alpha": ("α", "How fast the loss falls with size"),
    "beta": ("β", "How fast it falls with tokens"),
    "E": ("E", "The loss that neither removes"),
    "A": ("A", "The size term's factor"),
    "B": ("B", "The token term's factor"),
}


def _cell(estimate: Estimate | None, digits: int = 3) -> Cell:
    if estimate is None:
        return Cell(_UNPINNED)
    value, low, high = (f"{each:.{digits}g}".replace("-", "\N{MINUS SIGN}") for each in np.array(estimate, float))
    return Cell(value if estimate.low is None else f"{value} [{low}, {high}]", estimate)


def _column(heading: str, name: str) -> Column:
    return Column(heading, (name, f"{name}_low", f"{name}_high"))


def saturation_table(arms: Sequence[Arm]) -> Table:
    arms = [arm for arm in having(arms, LOSS) if len(arm.loops) >= fits.FEWEST_LOOP_COUNTS]
    caveats, rows = Caveats.of(arms, [LOSS]), []
    for arm in arms:
        losses = arm.items()[LOSS.task]
        fit, cells = fits.fit_saturation(np.array(arm.loops), losses), [Cell()] * 3
        if fit.shape in ("saturates", "still falling"):
            cells = [_cell(fit.limit, 5), _cell(fit.size), _cell(fit.rate)]
        means = np.where(np.isfinite(losses).all(0), losses.mean(0), np.inf)
        lowest = arm.loops[int(means.argmin())] if np.isfinite(means).any() else None
        rows.append([*map(Cell.of, (caveats.label(arm), fit.shape, lowest)), *cells])
    columns = [ARM, Column("With more loops, the loss", ("shape",), False), Column("Lowest at r", ("lowest_at",))]
    columns += [_column("Limit L∞", "limit"), _column("Z", "size"), _column("Rate z", "rate")]
    note = (
        "Where it saturates or is still falling, L(r) = L∞ + Z·exp(−z·r) is fitted to the mean over seeds. "
        "Brackets are 95% intervals from resampling the sequences. An irregular loss does not follow that curve."
    )
    title = "Does the validation loss saturate with the loops at inference?"
    return Table("saturation", title, columns, rows, [note, *caveats.notes]).without_empty_columns()


def scaling_laws(arms: Sequence[Arm]) -> Iterator[Table | Picture]:
    """A law for each kind of looped model that was trained at enough sizes, loop counts and lengths."""
    kinds = _kinds(arms)
    grids = [(name, runs) for name, members in kinds.items() if _is_grid(runs := _runs(members))]
    for number, (name, runs) in enumerate(grids, 1):
        law, stem = fits.fit_scaling_law(runs), "scaling_law" + (f"_{number}" if len(grids) > 1 else "")
        rows = [
            [Cell(symbol, (key,)), _cell(law.estimates[key]), Cell.of(meaning)]
            for key, (symbol, meaning) in _MEANINGS.items()
        ]
        columns = [Column.of_text("Parameter"), _column("Fit [95% interval]", "value"), Column.of_text("Meaning")]
        note = (
            "L = E + A·(N_once + r^φ·N_rec)^−α + B·D^−β, for the validation loss of a model trained with r loops on D "
            "tokens. N_rec counts the parameters inside the loop, and N_once the other layers'. Fitted to "
            f"{len(runs.loss)} runs; the intervals come from resampling their {law.cells} distinct settings."
        )
        if len(kinds[name]) > law.cells:
            note += " Arms that differ only in what the law leaves out, such as the rate, are pooled like seeds."
        yield Table(stem, f"The scaling law of {name}", columns, rows, [note])
        if law.estimates["phi"]:
            caption = "Each mark is a run at its K, and each line is the law at one length of training."
            yield Picture(stem, caption, partial(_draw_law, law, runs))


def _kinds(arms: Sequence[Arm]) -> dict[str, list[Arm]]:
    """Arms that one law may describe. The NonLoops of a family and optimizer belong to each of its kinds."""
    scored = [arm for arm in having(arms, LOSS) if arm.layout.loops in arm.loops]
    bases = {arm.name: arm.evaluation.bases[LOSS.task] for arm in scored}
    usual = bases[commonest(bases)] if bases else None
    families: dict[str, list[Arm]] = {}
    for arm in (arm for arm in scored if bases[arm.name] == usual):
        config = arm.training.config
        families.setdefault(f"{config.model.family} under {config.optim.name}", []).append(arm)
    kinds: dict[str, list[Arm]] = {}
    for family, members in families.items():
        plain = [arm for arm in members if arm.layout.loops == 1]
        for arm in (arm for arm in members if arm.layout.loops > 1):
            conditioning, train = scheme(arm.training.config), arm.training.config.train
            marks = {
                conditioning: conditioning != "none",
                f"{train.loop_sampling} loop counts": train.loop_sampling != "fixed",
                f"loops ramped over {train.loop_ramp:.0%}": bool(train.loop_ramp),
                f"gradients through {train.backprop_loops} loops": bool(train.backprop_loops),
            }
            name = ", ".join([family, *(mark for mark, applies in marks.items() if applies)])
            kinds.setdefault(name, plain[:]).append(arm)
    return kinds


def _runs(arms: Sequence[Arm]) -> fits.Runs:
    rows = []
    for arm in arms:
        cost, loops = arm.training.cost, arm.layout.loops
        sizes = cost.parameters - cost.embedding_parameters - cost.loop_parameters, cost.loop_parameters
        rows += [(*sizes, loops, arm.training.tokens, loss) for loss in arm.by_seed(LOSS, loops).values()]
    table = np.array(rows, dtype=float)
    return fits.Runs(*table[np.isfinite(table).all(1)].T)


def _is_grid(runs: fits.Runs) -> bool:
    return len(set(zip(*runs[:4], strict=True))) >= fits.FEWEST_CELLS and len(set(runs.loops)) > 1


def _draw_law(law: fits.ScalingLaw, runs: fits.Runs) -> Figure:
    x = Axis("Effective parameters, N_once + K^φ·N_rec", is_log=True, format="~s")
    panel, size = Panel(x, Axis(LOSS.label), size=(480, 300)), law.effective_parameters(runs)
    shapes = dict(zip(np.unique(runs.loops), itertools.cycle(SHAPES)))
    line = np.geomspace(size.min(), size.max())
    for index, tokens in enumerate(np.unique(runs.tokens)):
        style = replace(series_style(index, f"{format_count(tokens)} tokens"), shape=None)
        panel.line(style, map(Point, line, law.loss(line, tokens)))
        for at in np.flatnonzero(runs.tokens == tokens):
            loops, loss = runs.loops[at], runs.loss[at]
            facts = {"tokens": tokens, "loops": loops, "effective_parameters": size[at], "value": loss}
            mark = style.key(f"K = {loops:g}", shape=shapes[loops], size=8, is_hollow=True, width=0)
            panel.line(mark, [Point(size[at], loss, facts | {"fitted": law.loss(size[at], tokens)})])
    return Figure([panel])
