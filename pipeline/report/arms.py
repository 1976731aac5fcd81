"""A study's runs, gathered into arms, and the caveats on their numbers."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from pipeline.model import Layout
from pipeline.report.measures import HEADLINES, LOSS, OVERALL, Measure
from pipeline.report.runs import Basis, Evaluation, Problem, Run, Training, mismatch
from pipeline.runtime.experiment import PARENTS, TEACHER
from pipeline.runtime.scores import SOURCE
from pipeline.runtime.study_folder import StudyFolder

# The loop counts that the tables show, as multiples of K.
LANDMARKS = {"K/2": 0.5, "K": 1, "2K": 2, "3K": 3}
PARENT = "untouched parent"
SAME_BUDGET = 0.01  # adapters add a few FLOPs, and a run ends on a whole step


@dataclass(frozen=True, eq=False)
class Arm:
    name: str
    baseline: str | None
    index: int  # its place in the study, which fixes its colour
    runs: list[Run]
    parent: "Arm | None" = None  # the study's untouched parent, as an arm with these seeds and no training

    @property
    def is_control(self) -> bool:
        """A baseline that is the parent, trained on without loops. Every loop count is compared with its one score."""
        return self.parent is not None and self.layout.loops == 1

    @cached_property
    def evaluations(self) -> dict[int, Evaluation]:
        """Each seed's evaluation. All agree in their loop counts and in what they were measured on."""
        return {run.member.seed: run.evaluation for run in self.runs if run.evaluation}

    @property
    def evaluation(self) -> Evaluation:
        return next(iter(self.evaluations.values()))

    @cached_property
    def training(self) -> Training:
        return next(run.training for run in sorted(self.runs, key=lambda run: not run.evaluation) if run.training)

    @cached_property
    def layout(self) -> Layout:
        return self.training.config.model.shape.with_passes(self.training.cost.passes)

    @property
    def loops(self) -> list[int]:
        return self.evaluation.loops

    @cached_property
    def depths(self) -> list[int]:
        return [self.layout.executed_depth(loops) for loops in self.loops]

    def flops(self, loops: int) -> int:
        return self.training.cost.forward_flops(loops)

    def budget_against(self, other: "Arm") -> str:
        """Such as `1.5× the tokens`. Empty if both had the same tokens and FLOPs to train with."""
        ratios = {
            "tokens": self.training.tokens / other.training.tokens,
            "FLOPs": self.training.flops / other.training.flops,
        }
        unequal = {name: ratio for name, ratio in ratios.items() if abs(math.log(ratio)) > SAME_BUDGET}
        return " and ".join(f"{ratio:.2f}× the {name}" for name, ratio in unequal.items())

    def has(self, measure: Measure) -> bool:
        return bool(self.evaluations) and measure.task in self.evaluation.scores

    def is_partial(self, measure: Measure) -> bool:
        return self.has(measure) and self.evaluation.scores[measure.task][0].partial

    def values(self, measure: Measure) -> np.ndarray:
        """[seeds, loops], with NaN for whatever is not finite."""
        rows = [[score.value for score in each.scores[measure.task]] for each in self.evaluations.values()]
        return measure.scale * np.where(np.isfinite(rows), rows, np.nan)

    def items(self, columns: Sequence[int] | np.ndarray | slice = slice(None)) -> dict[str, np.ndarray]:
        """Each item's mean over the seeds, [items, loops], by task. `columns` picks among the loop counts."""
        seeds = [evaluation.items for evaluation in self.evaluations.values()]
        tasks = [task for task in seeds[0] if all(task in items for items in seeds)]
        return {task: np.array([items[task][:, columns] for items in seeds], np.float64).mean(0) for task in tasks}

    def by_seed(self, measure: Measure, loops: int) -> dict[int, float]:
        at = self.loops.index(loops)
        scores = {seed: each.scores[measure.task][at].value for seed, each in self.evaluations.items()}
        return {seed: measure.scale * value if math.isfinite(value) else math.nan for seed, value in scores.items()}

    def nominal_loops(self, landmark: str) -> int:
        return math.ceil(LANDMARKS[landmark] * self.layout.loops)

    def landmarks(self, available: Iterable[int]) -> dict[str, int]:
        """The available loop count that is nearest to each landmark, on the same side of K."""
        horizon, found = self.layout.loops, dict[str, list[int]]()
        for loops in available:
            beyond = "2K" if loops <= 2.5 * horizon else "3K"
            found.setdefault("K/2" if loops < horizon else "K" if loops == horizon else beyond, []).append(loops)
        return {
            name: min(found[name], key=lambda loops: abs(loops - self.nominal_loops(name)))
            for name in LANDMARKS
            if name in found
        }


def read_arms(study: StudyFolder, with_items: bool = True) -> list[Arm]:
    runs: dict[str, list[Run]] = {}
    for member in study.members:
        runs.setdefault(member.arm, []).append(Run.read(member, with_items))
    arms, parent = [], Run.of_parent(study, with_items).evaluation if study.has_parent else None
    for index, (name, seeds) in enumerate(runs.items()):
        _leave_out_odd_seeds(seeds)
        baseline = seeds[0].member.baseline
        same_seeds = [Run(run.member, evaluation=parent) for run in seeds if parent and run.evaluation]
        untouched = Arm(PARENT, None, index, same_seeds) if study.has_parent else None
        arms.append(Arm(name, None if baseline == name else baseline, index, seeds, untouched))
    return arms


def _leave_out_odd_seeds(runs: Sequence[Run]) -> None:
    """A mean over seeds needs them trained and measured alike, so leave out any that differ from the majority."""
    scored = [run for run in runs if run.evaluation]
    usual = max(scored, key=lambda run: sum(not _unlike(run, other) for other in scored), default=None)
    for run in scored:
        if usual and (how := _unlike(run, usual)):
            run.problems.append(Problem("left out", f"unlike seed {usual.member.seed}, it was {how}"))
            run.evaluation = None


def _unlike(run: Run, other: Run) -> str:
    assert run.evaluation and other.evaluation and run.training and other.training
    ours, theirs = (frozenset().union(*each.bases.values()) for each in (run.evaluation, other.evaluation))
    if how := mismatch(ours, theirs):
        return f"measured with {how}"
    if run.evaluation.loops != other.evaluation.loops:
        return "evaluated at other loop counts"
    own = {"train.seed", "model.noise_seed", *PARENTS, TEACHER}  # each seed may start from a parent of its own
    changed = [key for key in run.training.experiment.differences(other.training.experiment) if key not in own]
    if not changed:
        return ""
    return "trained with other code" if changed[0] == "code" else f"trained with another {changed[0]}"


def having(arms: Iterable[Arm], measure: Measure) -> list[Arm]:
    return [arm for arm in arms if arm.has(measure)]


def with_parent(arms: Iterable[Arm], measure: Measure) -> list[tuple[Arm, Arm]]:
    """Each arm and the untouched parent, where the two were measured alike."""
    pairs = ((arm, arm.parent) for arm in having(arms, measure) if arm.parent and arm.parent.has(measure))
    return [pair for pair in pairs if not mismatch(*(each.evaluation.bases[measure.task] for each in pair))]


def parent_score(arms: Iterable[Arm], measure: Measure) -> float | None:
    return next((float(parent.values(measure)[0, 0]) for _, parent in with_parent(arms, measure)), None)


def headline_measures(arms: Sequence[Arm]) -> list[Measure]:
    return [measure for measure in HEADLINES if having(arms, measure)]


def task_measures(arms: Sequence[Arm]) -> list[Measure]:
    return _measures_of_kinds(arms, "task", "group")


def source_measures(arms: Sequence[Arm]) -> list[Measure]:
    """The validation loss on each source of a mixture."""
    return _measures_of_kinds(arms, SOURCE)


def all_measures(arms: Sequence[Arm]) -> list[Measure]:
    measures = headline_measures(arms) + source_measures(arms) + task_measures(arms)
    return sorted(measures, key=lambda measure: not measure.is_loss)


def _measures_of_kinds(arms: Sequence[Arm], *kinds: str) -> list[Measure]:
    scores = (each[0] for arm in arms if arm.evaluations for each in arm.evaluation.scores.values())
    measures = (Measure.of(score) for score in scores if score.kind in kinds)
    return [measure for measure in dict.fromkeys(measures) if measure not in HEADLINES]


def summary_measures(arms: Sequence[Arm]) -> list[Measure]:
    """The measures that the verdicts rest on. A study of one or two tasks has no Overall, so its tasks are used."""
    tasks = task_measures(arms)
    return [measure for measure in (LOSS, OVERALL) if having(arms, measure)] + (tasks if len(tasks) <= 2 else [])


def item_counts(arms: Sequence[Arm], measure: Measure) -> str:
    """Such as `384 items, 191 truncated`."""
    scores = [arm.evaluation.scores[measure.task][0] for arm in having(arms, measure)]

    def span(counts: Sequence[int]) -> str:
        return " to ".join(f"{count:,}" for count in dict.fromkeys((min(counts), max(counts))))

    parts = [f"{span([score.n for score in scores])} {measure.items}"]
    if any(truncated := [score.truncated for score in scores]):
        parts.append(f"{span(truncated)} truncated")
    if any(shots := [score.shots for score in scores]):
        parts.append(f"{span(shots)}-shot")
    return ", ".join(parts)


def commonest(values: Mapping[str, Hashable]) -> str:
    """The first name among those whose value is the commonest."""
    counts = Counter(values.values())
    return max(values, key=lambda name: counts[values[name]])


@dataclass
class Caveats:
    """The notes of one figure or table. They go inside it, as it may be shared without the report."""

    general: list[str] = field(default_factory=list)
    _reasons: dict[str, str] = field(default_factory=dict)  # by the name of each arm that is not comparable

    @classmethod
    def of(cls, arms: Sequence[Arm], measures: Sequence[Measure]) -> "Caveats":
        caveats, tasks = cls(), [measure for measure in measures if not measure.is_loss]
        odd = [
            _measured_differently(arms, kind) for kind in ([measure for measure in measures if measure.is_loss], tasks)
        ]
        for arm in arms:
            if ways := [found[arm.name] for found in odd if arm.name in found]:
                caveats.mark(arm, f"measured with {' and '.join(ways)}")

        scored = [arm for arm in arms if any(map(arm.has, tasks))]
        if partial := [arm.name for arm in scored if any(map(arm.is_partial, tasks))]:
            whose = "" if len(partial) == len(scored) else f" for {', '.join(partial)}"
            caveats.general.append(f"Partial scores{whose}: task items were left out.")
        if (cut := max((_truncated(arm, tasks) for arm in scored), default=(0, 0)))[0]:
            caveats.general.append(
                f"{cut[0]:,} of {cut[1]:,} task items were truncated to fit the model's context, "
                "so it did not see their beginning."
            )
        if LOSS in measures and any(arm.is_partial(LOSS) for arm in arms):
            counts = sorted({arm.evaluation.scores[LOSS.task][0].n for arm in having(arms, LOSS)})
            caveats.general.append(
                f"The loss is over only {' or '.join(map(str, counts))} of the validation sequences."
            )
        # Leaving out a seed that diverged flatters its arm.
        for arm in arms:
            if 0 < len(arm.evaluations) < len(arm.runs):
                states = (problem.state for run in arm.runs if not run.evaluation for problem in run.problems)
                counted = f"only {len(arm.evaluations)} of {len(arm.runs)} seeds count"
                caveats.general.append(f"{arm.name}: {counted} (the rest: {', '.join(dict.fromkeys(states))}).")
        # The failed stage may be the evaluation that was to replace these scores.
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


def _truncated(arm: Arm, measures: Sequence[Measure]) -> tuple[int, int]:
    """The truncated items and all items. An item that is part of several measures counts once."""
    tasks = {sample.task for measure in measures if arm.has(measure) for sample in arm.evaluation.bases[measure.task]}
    scores = [arm.evaluation.scores[task][0] for task in tasks]
    return sum(score.truncated for score in scores), sum(score.n for score in scores)


def _measured_differently(arms: Sequence[Arm], measures: Sequence[Measure]) -> dict[str, str]:
    """The arms that were measured differently from the majority, and how."""
    own: dict[str, Basis] = defaultdict(frozenset)
    usual: dict[str, Basis] = defaultdict(frozenset)
    for measure in measures:
        bases = {arm.name: arm.evaluation.bases[measure.task] for arm in having(arms, measure)}
        for name, basis in bases.items():
            if basis != (common := bases[commonest(bases)]):
                own[name] |= basis
                usual[name] |= common
    return {name: mismatch(own[name], usual[name]) for name in own}
