"""Reading a run's folder: its usable results, why any others are unusable, and what its scores were measured on."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pyarrow import ArrowException

from looped_common.errors import UserError, some_of
from looped_common.files import read_json, sha256_json
from looped_common.settings import validate
from looped_common.tables import read_csv
from pipeline.analyze import Analysis
from pipeline.evaluate import Score, read_scores, roll_up
from pipeline.evaluate.catalog import VALIDATION
from pipeline.generate import latency
from pipeline.model.cost import Cost
from pipeline.report.measures import Measure
from pipeline.runtime.experiment import Experiment
from pipeline.runtime.results import Result
from pipeline.runtime.run_folder import RunFolder
from pipeline.runtime.scores import (
    CheckpointScore,
    StepwiseScore,
    read_checkpoint_scores,
    read_headline_items,
    read_stepwise_scores,
)
from pipeline.runtime.study_folder import Member, StudyFolder
from pipeline.train.config import RunConfig
from pipeline.train.migrations import cost_of, flops_of_run


class Sample(NamedTuple):
    """The first `count` items of a split."""

    task: str
    content: str  # a hash
    count: int  # type: ignore[assignment]
    metric: str
    shots: int
    prompts: str | None  # a hash
    is_masked: bool  # attention stayed within each document
    code: str  # what the head and the loss computed


Basis = frozenset[Sample]  # all that a score was measured on


@dataclass(frozen=True)
class Evaluation:
    record: dict[str, Any]
    loops: list[int]
    scores: dict[str, list[Score]]  # each task's headline metric at each of `loops`
    bases: dict[str, Basis]
    items: dict[str, np.ndarray]  # [items, loops] by task, in the report's units; BBH comes as its subtasks
    by_step: list[CheckpointScore]  # the headline scores of its checkpoints, if they were evaluated
    stepwise: list[StepwiseScore]  # the headline scores under cache budgets and early exits

    @property
    def groups(self) -> dict[str, dict[str, float]]:
        """The harness's groups of tasks, and each task's weight."""
        return self.record["groups"]

    def measure(self, task: str) -> Measure:
        return Measure.of(self.scores[task][0])

    @classmethod
    def read(cls, folder: Path, record: dict[str, Any], with_items: bool) -> "Evaluation":
        loops = sorted(record["loops"])
        rows = {(score.task, score.loops): score for score in read_scores(folder) if score.headline}
        scores = {task: [rows[task, count] for count in loops] for task, _ in rows}
        hashes = record["task_hashes"] | ({VALIDATION: record["data_fingerprint"]} if VALIDATION in scores else {})
        hashes |= {f"{VALIDATION}/{name}": source["fingerprint"] for name, source in record["sources"].items()}
        samples = {}
        for task, content in hashes.items():
            first, prompts = scores[task][0], record["prompt_hashes"].get(task)
            is_masked = record["mask_documents"] and Measure(task).is_loss
            sample = Sample(task, content, first.n, first.metric, first.shots, prompts, is_masked, record["code"])
            samples[task] = frozenset([sample])
        bases = roll_up(samples, lambda parts: frozenset().union(*parts), record["groups"])
        bases |= {task: bases[task.partition("/")[0]] for task in scores if scores[task][0].kind == "difficulty"}
        items = read_headline_items(folder) if with_items else {}
        # A large study holds millions of right-or-wrong answers, which need no double precision.
        items |= {task: (100 * each).astype(np.float32) for task, each in items.items() if scores[task][0].scale == 100}
        by_step = [row for row in read_checkpoint_scores(folder) if row.headline]
        stepwise = [row for row in read_stepwise_scores(folder) if row.headline]
        return cls(record, loops, scores, bases, items, by_step, stepwise)


def mismatch(ours: Basis, theirs: Basis) -> str:
    """How `ours` differs, worded to follow "measured with". Empty if it does not."""
    mine, others = ({sample.task: sample for sample in basis} for basis in (ours, theirs))
    if odd := mine.keys() ^ others.keys():
        return f"another choice of tasks ({some_of(sorted(odd))})"
    if odd_data := sorted(task for task in mine if mine[task].content != others[task].content):
        odd_tasks = [task for task in odd_data if not Measure(task).is_loss]
        return f"other task data ({some_of(odd_tasks)})" if odd_tasks else "other validation data"
    for task in sorted(mine):
        if mine[task].code != others[task].code:
            return "other code for the head or the loss"
        if mine[task].is_masked != others[task].is_masked:
            return "another mask between documents (evaluate.mask_documents gives all arms the same)"
        if mine[task].shots != others[task].shots:
            return f"other shots ({mine[task].shots} against {others[task].shots} in {task})"
        if mine[task].count != others[task].count:
            counts = f"{mine[task].count:,} {Measure(task).items} against {others[task].count:,}"
            return f"another limit ({counts}{'' if task == VALIDATION else f' in {task}'})"
        if mine[task].metric != others[task].metric:
            return f"another metric ({mine[task].metric} against {others[task].metric} in {task})"
    if reworded := sorted(task for task in mine if mine[task].prompts != others[task].prompts):
        return f"other prompts ({some_of(reworded)})"
    return ""


class Problem(NamedTuple):
    state: str
    reason: str


@dataclass(frozen=True)
class Training:
    config: RunConfig
    experiment: Experiment
    tokens: int  # when it has finished
    seq_len: int
    cost: Cost
    flops: int
    code: frozenset[str]  # one hash for each state of the code that an attempt ran
    has_labels: bool = False  # its sequences differ in their number of targets


@dataclass
class Run:
    member: Member
    training: Training | None = None
    evaluation: Evaluation | None = None
    analysed_on: tuple[str, int, bool] | None = None  # as `Analysis.sample`
    timings: list[latency.Latency] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    @classmethod
    def read(cls, member: Member, with_items: bool) -> "Run":
        run, finished = cls(member), False
        with run._reading("run"):
            finished = run._read_training()
        if finished:
            with run._reading("evaluation"):
                run._read_evaluation(with_items)
            with run._reading("analysis"):
                run._read_analysis()
            with run._reading("latency"):
                run._read_latency()
        if member.error and not any(member.error in problem.reason for problem in run.problems):
            run.problems.append(Problem("error", member.error))
        return run

    @classmethod
    def of_parent(cls, study: StudyFolder, with_items: bool) -> "Run":
        """The study's untouched parent, which has only an evaluation."""
        result = Result(study.parent_evaluation, "evaluation")
        run = cls(Member("", None, 0, RunFolder(result.folder)))
        with run._reading("evaluation"):
            if result.status().holds:
                run.evaluation = Evaluation.read(result.folder, result.record, with_items)
        return run

    @contextmanager
    def _reading(self, part: str) -> Iterator[None]:
        """One damaged file must not cost the other arms their report."""
        try:
            yield
        except (OSError, ValueError, KeyError, TypeError, ArrowException) as error:
            detail = str(error) if isinstance(error, UserError) else f"{self.member.run.path}: {error!r}"
            self.problems.append(Problem("unreadable", f"its {part} cannot be read: {detail}"))

    def _read_training(self) -> bool:
        """Whether the run has finished."""
        folder = self.member.run
        if self.member.is_other_run:
            self.problems.append(Problem("stale", str(self.member.error)))
            return False
        if folder.exists():
            config = validate(RunConfig, folder.config(), str(folder.path))
            if config.train.seed != self.member.seed:
                self.problems.append(Problem("stale", f"{folder.path} holds a run of seed {config.train.seed}"))
                return False
            manifest = read_json(folder.path / "data_manifest.json")
            tokens = folder.info()["steps"] * config.train.global_batch * manifest["seq_len"]
            code = frozenset(sha256_json(attempt.code) for attempt in folder.attempts())
            cost, flops = cost_of(folder), flops_of_run(folder)
            seq_len, has_labels = manifest["seq_len"], manifest.get("has_labels", False)
            self.training = Training(config, folder.experiment(), tokens, seq_len, cost, flops, code, has_labels)
        state = folder.state()
        if state != "finished":
            self.problems.append(Problem(state, self._why_unfinished()))
        elif self.training is None:
            self.problems.append(Problem("unreadable", f"{folder.path} has a model, but no record of its training"))
        elif folder.has_lost_weights():
            self.problems.append(Problem("weights gone", "any scores are of weights that have been deleted"))
        return state == "finished" and self.training is not None

    def _why_unfinished(self) -> str:
        folder = self.member.run
        if not (attempts := folder.attempts()):
            return self.member.error or "training has not begun"
        step = max((row["step"] for row in folder.metrics()), default=0)
        reason = attempts[-1].reason or self.member.error
        return f"at step {step:,} of {folder.info()['steps']:,}" + (f": {reason}" if reason else "")

    def _read_evaluation(self, with_items: bool) -> None:
        if not (result := Result(self.member.evaluation, "evaluation")).exists():
            self.problems.append(Problem("not evaluated", self.member.error or "trained, but it has no scores yet"))
        elif self._holds(result):
            self.evaluation = Evaluation.read(result.folder, result.record, with_items)

    def _read_analysis(self) -> None:
        if self._holds(Result(self.member.analysis, "analysis")):
            self.analysed_on = Analysis.open(self.member.analysis).sample

    def _read_latency(self) -> None:
        table = self.member.run.latency / latency.TABLE
        if table.is_file() and self._holds(Result(table.parent, "latency")):
            rows = read_csv(table, latency.Latency, written_by="looped latency")
            self.timings = [row for row in rows if row.kv_budget is None]  # they are set against the plain scores

    def _holds(self, result: Result) -> bool:
        status = result.status(of=self.member.run)
        if status.state == "out of date":
            self.problems.append(Problem("stale", f"its {result.kind} is out of date and left out: it {status.reason}"))
        return status.holds
