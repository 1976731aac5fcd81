"""Each arm's difference from its baseline, with its intervals."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from looped_common.plots import new_figure
from pipeline.report.arms import LANDMARKS
from pipeline.report.caveats import Caveats
from pipeline.report.comparisons import Comparison, Difference, arms_in
from pipeline.report.drawing import footnote, label
from pipeline.report.measures import Measure

_OUTCOMES = {1: ("better", "#0072B2", "o"), -1: ("worse", "#D55E00", "s"), 0: ("within noise", "0.45", "o")}

_SEED_TICK: dict[str, Any] = {"marker": "|", "markersize": 11, "markeredgewidth": 0.8, "linestyle": "none"}


def draw_forest(comparisons: Sequence[Comparison], measure: Measure) -> Figure:
    shown = [comparison for comparison in comparisons if comparison.differences]
    landmarks = [name for name in LANDMARKS if any(comparison.at(name) for comparison in shown)]
    baselines = {str(comparison.arm.baseline) for comparison in shown}
    names = [label(c.arm.name) + (f"\nvs {label(str(c.arm.baseline))}" if len(baselines) > 1 else "") for c in shown]
    row_height = 0.12 + 0.16 * max(name.count("\n") + 1 for name in names)
    figure, panels = new_figure(len(landmarks), size=(1.7 + 4.6 / len(landmarks), 1.6 + row_height * len(shown)))
    figure.set_layout_engine("constrained", wspace=0.06)
    for panel, landmark in zip(panels, landmarks, strict=True):
        _draw_panel(panel, shown, landmark)
        panel.set_yticks(range(len(shown)), names if panel is panels[0] else [""] * len(shown), size=9)
        panel.set_xlabel(f"Difference ({measure.difference_unit})", size=9)

    found = [difference for comparison in shown for name in landmarks if (difference := comparison.at(name))]
    keys = [Line2D([], [], linestyle="none", label=_OUTCOMES[key][0], **_point(key)) for key in _OUTCOMES]
    keys.append(Line2D([], [], color="0.45", linewidth=3, label=f"95% over {measure.items}"))
    if any(difference.over_seeds for difference in found):
        keys.append(Line2D([], [], color="0.45", linewidth=0.8, label="95% over seeds"))
    if any(len(difference.by_seed) > 1 for difference in found):
        keys.append(Line2D([], [], color="0.45", label="each seed", **_SEED_TICK))
    against = label(baselines.pop(), 60) if len(baselines) == 1 else "its baseline"
    title = f"{measure.title} minus that of {against} ({'lower' if measure.is_loss else 'higher'} is better)"
    across = len(keys) if len(keys) <= 4 or len(landmarks) > 2 else 3
    figure.legend(handles=keys, title=title, loc="outside upper center", ncols=across, frameon=False, fontsize=9)

    notes = Caveats.of(arms_in(shown), [measure]).general
    if not all(difference.over_seeds for difference in found if math.isfinite(difference.value)):
        notes.append(measure.seed_note)
    if refused := [comparison.arm.name for comparison in comparisons if comparison.refusal]:
        notes.append(f"Could not be compared: {', '.join(refused)}.")
    footnote(figure, notes)
    return figure


def _point(outcome: int) -> dict[str, Any]:
    _, colour, marker = _OUTCOMES[outcome]
    return {"color": colour, "marker": marker, "markersize": 5.5, "markerfacecolor": colour if outcome else "white"}


def _draw_panel(panel: Axes, comparisons: Sequence[Comparison], landmark: str) -> None:
    panel.axvline(0, color="0.2", linewidth=0.8)
    depths, is_nominal = set(), True
    for row, comparison in enumerate(comparisons):
        if difference := comparison.at(landmark):
            _draw_difference(panel, row, difference)
            arm, loops = comparison.arm, comparison.landmarks[landmark]
            depths.add(arm.layout.executed_depth(loops))
            is_nominal &= loops == arm.nominal_loops(landmark)
    span = f"depth {min(depths)}" + (f"–{max(depths)}" if len(depths) > 1 else "")
    panel.set_title(f"{'At' if is_nominal else 'Near'} {landmark} ({span})", size=10)
    panel.set_ylim(len(comparisons) - 0.5, -0.5)
    panel.margins(x=0.1)
    panel.xaxis.set_major_locator(MaxNLocator(4))
    panel.spines["left"].set_visible(False)
    panel.tick_params(axis="y", length=0)
    panel.tick_params(axis="x", labelsize=8)


def _draw_difference(panel: Axes, row: int, difference: Difference) -> None:
    if not math.isfinite(difference.value):
        panel.text(0.5, row, "not finite", transform=panel.get_yaxis_transform(), ha="center", va="center", size=8)
        return
    point = _point(difference.outcome)
    for interval, width in ((difference.over_seeds, 0.8), (difference.over_items, 3)):
        if interval:
            panel.plot(interval, [row, row], color=point["color"], linewidth=width, solid_capstyle="butt")
    if len(difference.by_seed) > 1:
        panel.plot(difference.by_seed, [row] * len(difference.by_seed), color=point["color"], **_SEED_TICK)
    panel.plot(difference.value, row, **point)
