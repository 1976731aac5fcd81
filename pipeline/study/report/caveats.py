"""What a reader must know of the numbers in one figure or table. It goes inside them, as they travel alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pipeline.study.report.arms import Arm, commonest, having
from pipeline.study.report.evaluations import mismatch
from pipeline.study.report.measures import Measure


@dataclass
class Caveats:
    _marks: dict[str, list[str]] = field(default_factory=dict)  # by arm
    _marked: dict[str, str] = field(default_factory=dict)  # each note's mark
    general: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, arms: Sequence[Arm], measures: Sequence[Measure]) -> "Caveats":
        caveats = cls()
        for measure in measures:
            bases = {arm.name: arm.evaluation.bases[measure.task] for arm in having(arms, measure)}
            for name, basis in bases.items():
                if how := mismatch(basis, bases[commonest(bases)]):
                    caveats.mark(name, f"Not comparable with the other arms: measured on {how}.")
        tasks = [measure for measure in measures if not measure.is_loss]
        if any(arm.evaluation.scores[task.task][0].partial for task in tasks for arm in having(arms, task)):
            caveats.general.append("Partial: a limit left task items out, so these are not the full tasks' scores.")
        return caveats

    def mark(self, arm: str, note: str) -> None:
        mark = self._marked.setdefault(note, f"†{len(self._marked) + 1}" if self._marked else "†")
        if mark not in self._marks.setdefault(arm, []):
            self._marks[arm].append(mark)

    def label(self, arm: Arm) -> str:
        return " ".join([arm.name, *self._marks.get(arm.name, [])])

    @property
    def notes(self) -> list[str]:
        return [f"{mark} {note}" for note, mark in self._marked.items()] + self.general
