"""The arms' analyses, overlaid a few at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from looped_common.plots import line_style
from pipeline.analyze import overlay_figures
from pipeline.report.arms import Arm
from pipeline.report.drawing import Picture, arm_style
from pipeline.report.formats import one_line

_MOST_OVERLAID = 6
_CAPTIONS = {
    "geometry": "How the state moves from one loop to the next.",
    "interaction": "How much each block's update changes when one earlier block is skipped.",
    "lags": "That interaction by the number of loops between the two blocks, beyond K.",
    "pairings": "That interaction for each pair of core layers, beyond K.",
}


def diagnostic_pictures(arms: Sequence[Arm]) -> Iterator[tuple[str, list[Picture]]]:
    """Each overlay's arms in words, and its pictures. An arm's first analysed seed stands for it."""
    runs = {arm: run for arm in arms for run in reversed(arm.runs) if run.analysed_on}
    samples = {
        run.analysed_on: [arm for arm in runs if runs[arm].analysed_on == run.analysed_on] for run in runs.values()
    }
    groups = [(sample, group) for sample, alike in samples.items() for group in _groups(alike)]
    for number, (sample, group) in enumerate(groups, 1):
        assert sample is not None
        folders: dict[str, Path] = {one_line(arm.name): runs[arm].member.run.analysis for arm in group}
        figures, suffix = overlay_figures(folders), f"_{number}" if len(groups) > 1 else ""
        for key in figures.keys() & {"geometry", "lags"}:
            _restyle(figures[key], group)
        origin = f" One seed of each arm, on {sample[1]:,} sequences of data {sample[0][:8]}."
        yield (
            ", ".join(folders),
            [
                Picture(f"diagnostics_{key}{suffix}", _CAPTIONS[key] + origin, partial(figures.pop, key))
                for key in figures
            ],
        )


def _restyle(figure: Figure, arms: Sequence[Arm]) -> None:
    """An overlay colours its curves by their order. Give each arm the look it has in the rest of the report."""
    styles = {to_hex(str(line_style(place)["color"])): arm_style(arm) for place, arm in enumerate(arms)}
    for line in figure.findobj(Line2D):
        line.set(**styles.get(to_hex(line.get_color()), {}))
    for band in (band for panel in figure.axes for band in panel.collections):
        if style := styles.get(to_hex(band.get_facecolor()[0])):  # type: ignore[arg-type]
            band.set_color(style["color"])


def _groups(arms: Sequence[Arm]) -> list[list[Arm]]:
    """A baseline leads each, as the overlay's relative differences are from the first."""
    by_name, followers = {arm.name: arm for arm in arms}, Counter(arm.baseline for arm in arms)
    if len(arms) <= _MOST_OVERLAID:
        return [sorted(arms, key=lambda arm: -followers[arm.name])]
    families: dict[str | None, list[Arm]] = {}
    for arm in arms:
        if arm.baseline in by_name or not followers[arm.name]:
            families.setdefault(arm.baseline if arm.baseline in by_name else None, []).append(arm)
    return [
        ([] if name is None else [by_name[name]]) + family[start : start + _MOST_OVERLAID - 1]
        for name, family in families.items()
        for start in range(0, len(family), _MOST_OVERLAID - 1)
    ]
