"""How each arm was tuned: its trials' losses, and whether the grid reached far enough."""

import math
from collections.abc import Iterator, Sequence

from looped_common.plots import Axis, Figure, Panel, Point
from looped_common.privacy import anonymous, without_locations
from pipeline.report.arms import Arm
from pipeline.report.figures import arm_style
from pipeline.report.formats import ARM, Cell, Column, Table
from pipeline.report.measures import LOSS
from pipeline.runtime.study_folder import StudyFolder, Trial, are_numbers, edge_of, spelled


def _chosen(study: StudyFolder) -> dict[str, Trial]:
    members = {member.run for member in study.members}
    return {trial.arm: trial for trial in study.trials if trial.run in members}


def edge_warnings(study: StudyFolder) -> Iterator[str]:
    for arm, best in _chosen(study).items():
        for key, value in best.settings.items() if best.loss is not None else ():
            if edge := edge_of(value, [(each.settings[key], each.loss) for each in study.trials if each.arm == arm]):
                further = "lower" if edge == "lowest" else "higher"
                yield (
                    f"{arm}: its best {key}, {value:g}, is at the edge, the {edge} tried. Add a {further} one to tune, "
                    "or raise extend_tuning."
                )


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
    return Figure([_draw_key(key, [each for each in trials if key in each.settings], arms, chosen) for key in keys])


def _draw_key(key: str, trials: Sequence[Trial], arms: Sequence[Arm], chosen: dict[str, Trial]) -> Panel:
    values = {str(trial.settings[key]): trial.settings[key] for trial in trials}
    places = values if are_numbers(list(values.values())) else {text: at for at, text in enumerate(values)}
    ticks = {place: without_locations(text) for text, place in sorted(places.items(), key=lambda each: each[1])}
    panel = Panel(Axis(key, is_log=min(ticks) > 0, ticks=ticks), Axis("Tuning loss at K (nats)"), size=(440, 270))
    worst = max((trial.loss for trial in trials if trial.loss is not None), default=1)
    for arm in arms:
        style, points = arm_style(arm), dict[float, Point]()
        own = [trial for trial in trials if trial.arm == arm.name]
        for trial in sorted(own, key=lambda each: -math.inf if each.loss is None else -each.loss):  # the best stays
            x = places[str(trial.settings[key])]
            facts = {"arm": arm.name, "trial": spelled(trial.settings), "value": trial.loss}
            points[x] = Point(x, math.nan if trial.loss is None else trial.loss, facts)
            if chosen.get(arm.name) is trial:
                panel.line(
                    style.key("chosen", shape="circle", size=15, is_hollow=True, width=0), [Point(*points[x][:2])]
                )
        panel.line(style, [points[x] for x in sorted(points)])
        lost = [point._replace(y=1.02 * worst) for point in points.values() if math.isnan(point.y)]
        panel.line(style.key("diverged or unfinished", shape="cross", size=9, is_hollow=True, width=0), lost)
    return panel
