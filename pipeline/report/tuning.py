"""How each arm was tuned: its trials' losses, and whether the grid reached far enough."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from looped_common.plots import as_text
from looped_common.privacy import anonymous, without_locations
from pipeline.report.arms import Arm, Caveats
from pipeline.report.figures import arm_legend, arm_style, grid
from pipeline.report.formats import Cell, Column, Table
from pipeline.report.measures import LOSS
from pipeline.report.tables import ARM
from pipeline.runtime.study_folder import StudyFolder, Trial, spelled

_CHOSEN: dict[str, Any] = {"marker": "o", "markersize": 10, "markerfacecolor": "none", "linestyle": "none"}
_NO_LOSS: dict[str, Any] = {"marker": "x", "markersize": 6, "linestyle": "none"}


def _chosen(study: StudyFolder) -> dict[str, Trial]:
    members = {member.run for member in study.members}
    return {trial.arm: trial for trial in study.trials if trial.run in members}


def _are_numbers(values: Sequence[Any]) -> bool:
    return all(isinstance(value, int | float) and not isinstance(value, bool) for value in values)


def edge_warnings(study: StudyFolder) -> Iterator[str]:
    for arm, best in _chosen(study).items():
        for key, value in best.settings.items():
            tried = [trial.settings[key] for trial in study.trials if trial.arm == arm]
            # Zero is a natural lower edge, as with no weight decay.
            if _are_numbers(tried) and min(tried) < max(tried) and value in (min(tried), max(tried)) and value != 0:
                end, further = ("lowest", "lower") if value == min(tried) else ("highest", "higher")
                yield f"{arm}: its best {key}, {value:g}, is at the edge, the {end} tried. Add a {further} one to tune."


def untuned_arms(study: StudyFolder) -> list[str]:
    chosen = _chosen(study)
    return list(dict.fromkeys(trial.arm for trial in study.trials if trial.arm not in chosen))


def tuning_table(study: StudyFolder, trials: Sequence[Trial]) -> Table:
    chosen, rows, keys = _chosen(study), [], dict.fromkeys(key for trial in trials for key in trial.settings)
    for trial in trials:
        is_chosen = chosen.get(trial.arm) is trial
        state = "chosen" if is_chosen else "" if trial.loss is not None else _why_no_loss(trial)
        loss = Cell() if trial.loss is None else Cell(LOSS.format(trial.loss), (trial.loss,))
        rows.append([Cell.of(trial.arm), Cell.of(spelled(trial.settings)), loss, Cell(state, (state,), int(is_chosen))])
    columns = [ARM, Column.of_text("Trial"), Column("Loss at K (nats)", ("loss",)), Column.of_text("State")]
    note = "Each trial is the arm's first seed. Its loss is over validation sequences that nothing else here scores."
    facts = [
        {key: without_locations(trial.settings.get(key)) for key in keys} | {"run": trial.run.path.name}
        for trial in trials
    ]
    return Table("tuning", "The trials that tuned each arm", columns, rows, [note], facts)


def _why_no_loss(trial: Trial) -> str:
    if trial.error:
        return anonymous(trial.error, trial.run.hosts())
    state = trial.run.state()
    return "no loss yet, or not finite" if state == "finished" else state


def draw_tuning(study: StudyFolder, trials: Sequence[Trial], arms: Sequence[Arm]) -> Figure:
    """A panel for each tuned key. Where there are several, a point is the best over the other keys."""
    keys, chosen = list(dict.fromkeys(key for trial in trials for key in trial.settings)), _chosen(study)
    arms = [arm for arm in arms if any(trial.arm == arm.name for trial in trials)]
    figure, panels = grid(len(keys), 2, (5.4, 3.6))
    for panel, key in zip(panels, keys, strict=True):
        _draw_key(panel, key, [trial for trial in trials if key in trial.settings], arms, chosen)
    marks = [Line2D([], [], color="0.35", label="chosen", **_CHOSEN)]
    if any(trial.loss is None for trial in trials):
        marks.append(Line2D([], [], color="0.35", label="diverged or unfinished", **_NO_LOSS))
    arm_legend(figure, arms, Caveats(), marks)
    return figure


def _draw_key(panel: Axes, key: str, trials: Sequence[Trial], arms: Sequence[Arm], chosen: dict[str, Trial]) -> None:
    values = {str(trial.settings[key]): trial.settings[key] for trial in trials}
    places = values if _are_numbers(list(values.values())) else {text: at for at, text in enumerate(values)}
    for arm in arms:
        style, lowest = arm_style(arm), dict[float, float]()
        for trial in (trial for trial in trials if trial.arm == arm.name):
            x = places[str(trial.settings[key])]
            lowest[x] = min(lowest.get(x, math.inf), math.inf if trial.loss is None else trial.loss)
            if chosen.get(arm.name) is trial:
                panel.plot([x], [lowest[x]], color=style["color"], zorder=3, **_CHOSEN)
        xs = sorted(lowest)
        panel.plot(xs, [lowest[x] for x in xs], **style)
        lost = [x for x in xs if lowest[x] == math.inf]
        panel.plot(lost, [0.97] * len(lost), color=style["color"], transform=panel.get_xaxis_transform(), **_NO_LOSS)
    if min(places.values()) > 0:
        panel.set_xscale("log")
        panel.minorticks_off()
    panel.set_xticks(list(places.values()), [as_text(without_locations(text)) for text in places])
    panel.set(xlabel=as_text(key), ylabel="Tuning loss at K (nats)", ymargin=0.12)
    panel.ticklabel_format(axis="y", useOffset=False)
