"""What a reader must know of the numbers in one figure or table. It goes inside them, as they travel alone."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from pipeline.report.arms import Arm, commonest, having
from pipeline.report.evaluations import Basis, mismatch
from pipeline.report.measures import LOSS, Measure


@dataclass
class Caveats:
    general: list[str] = field(default_factory=list)
    _reasons: dict[str, str] = field(default_factory=dict)  # by the name of each arm that is not comparable

    @classmethod
    def of(cls, arms: Sequence[Arm], measures: Sequence[Measure]) -> "Caveats":
        caveats, tasks = cls(), [measure for measure in measures if not measure.is_loss]
        odd = [_odd_ones(arms, kind) for kind in ([LOSS] * (LOSS in measures), tasks)]
        for arm in arms:
            if ways := [found[arm.name] for found in odd if arm.name in found]:
                caveats.mark(arm, f"measured with {' and '.join(ways)}")

        scored = [arm for arm in arms if any(map(arm.has, tasks))]
        if partial := [arm.name for arm in scored if any(map(arm.is_partial, tasks))]:
            whose = "" if len(partial) == len(scored) else f" for {', '.join(partial)}"
            caveats.general.append(f"Partial scores{whose}: task items were left out.")
        if LOSS in measures and any(arm.is_partial(LOSS) for arm in arms):
            counts = sorted({arm.evaluation.scores[LOSS.task][0].n for arm in having(arms, LOSS)})
            caveats.general.append(f"The loss is over the first {' or '.join(map(str, counts))} validation sequences.")
        # Leaving out a seed that diverged flatters its arm.
        for arm in arms:
            if 0 < len(arm.evaluations) < len(arm.runs):
                states = (problem.state for run in arm.runs if not run.evaluation for problem in run.problems)
                counted = f"only {len(arm.evaluations)} of {len(arm.runs)} seeds count"
                caveats.general.append(f"{arm.name}: {counted} (the rest: {', '.join(dict.fromkeys(states))}).")
        # The error may be that new scores could not be made.
        if failed := dict.fromkeys(arm.name for arm in arms for run in arm.runs if run.evaluation and run.member.error):
            caveats.general.append(f"A stage failed, so scores may date from earlier settings: {', '.join(failed)}.")
        code = {state for arm in arms for run in arm.runs if run.training for state in run.training.code}
        if len(code) > 1:
            caveats.general.append(f"The runs were trained with {len(code)} versions of the code; see their attempts/.")
        return caveats

    def mark(self, arm: Arm, reason: str) -> None:
        self._reasons[arm.name] = reason

    def is_marked(self, arm: Arm) -> bool:
        return arm.name in self._reasons

    def label(self, arm: Arm) -> str:
        return f"{arm.name} {self._marks[self._reasons[arm.name]]}" if self.is_marked(arm) else arm.name

    @property
    def notes(self) -> list[str]:
        return [
            f"{mark} Not comparable with the other arms: {why}." for why, mark in self._marks.items()
        ] + self.general

    @property
    def _marks(self) -> dict[str, str]:
        reasons = dict.fromkeys(self._reasons.values())
        return {reason: f"†{number}" if len(reasons) > 1 else "†" for number, reason in enumerate(reasons, 1)}


def _odd_ones(arms: Sequence[Arm], measures: Sequence[Measure]) -> dict[str, str]:
    """The arms that were not measured as most were, and how."""
    own: dict[str, Basis] = defaultdict(frozenset)
    usual: dict[str, Basis] = defaultdict(frozenset)
    for measure in measures:
        bases = {arm.name: arm.evaluation.bases[measure.task] for arm in having(arms, measure)}
        for name, basis in bases.items():
            if basis != (common := bases[commonest(bases)]):
                own[name] |= basis
                usual[name] |= common
    return {name: mismatch(own[name], usual[name]) for name in own}
