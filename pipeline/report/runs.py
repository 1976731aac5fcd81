"""What can be trusted in one run's folder, the reason for whatever cannot, and what its scores were measured on."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pyarrow import ArrowException

from looped_common.errors import UserError, some_of
from looped_common.files import read_json, sha256_json
from looped_common.settings import validate
from looped_common.tables import read_csv
from pipeline.analyze import Analysis
from pipeline.analyze.request import RECORD as ANALYSIS_RECORD
from pipeline.evaluate import Score, read_record, read_scores, roll_up
from pipeline.evaluate.catalog import VALIDATION
from pipeline.generate import latency
from pipeline.model.cost import Cost, skeleton
from pipeline.model.folder import WEIGHTS
from pipeline.report.measures import Measure
from pipeline.runs.freshness import has_rounded_logits, is_of_weights
from pipeline.runs.scores import RECORD as EVALUATION_RECORD
from pipeline.runs.scores import CheckpointScore, read_checkpoint_scores, read_headline_items
from pipeline.runs.study_folder import Member
from pipeline.train.config import RunConfig
from pipeline.train.cost import mean_flops_per_token


class Sample(NamedTuple):
    """The first `count` items of a split."""

    task: str
    content: str  # a hash
    count: int  # type: ignore[assignment]
    metric: str
    shots: int
    prompts: str | None  # a hash


Basis = frozenset[Sample]  # all that a score was measured on


@dataclass(frozen=True)
class Evaluation:
    record: dict[str, Any]
    loops: list[int]
    scores: dict[str, list[Score]]  # each task's headline metric at each of `loops`
    bases: dict[str, Basis]
    items: dict[str, np.ndarray]  # [items, loops] by task, in the report's units; BBH comes as its subtasks
    by_step: list[CheckpointScore]  # the headline scores of its checkpoints, if they were evaluated

    @property
    def groups(self) -> dict[str, dict[str, float]]:
        """The harness's groups of tasks, and each task's weight."""
        return self.record.get("groups", {})

    def measure(self, task: str) -> Measure:
        return Measure.of(self.scores[task][0])

    @classmethod
    def read(cls, folder: Path, record: dict[str, Any], with_items: bool) -> "Evaluation":
        loops = sorted(record["loops"])
        rows = {(score.task, score.loops): score for score in read_scores(folder) if score.headline}
        scores = {task: [rows[task, count] for count in loops] for task, _ in rows}
        hashes = record["task_hashes"] | ({VALIDATION: record["data_fingerprint"]} if VALIDATION in scores else {})
        samples = {}
        for task, content in hashes.items():
            first = scores[task][0]
            sample = Sample(task, content, first.n, first.metric, first.shots, record["prompt_hashes"].get(task))
            samples[task] = frozenset([sample])
        bases = roll_up(samples, lambda parts: frozenset().union(*parts), record.get("groups"))
        bases |= {task: bases[task.partition("/")[0]] for task in scores if scores[task][0].kind == "difficulty"}
        items = read_headline_items(folder) if with_items else {}
        # A large study holds millions of right-or-wrong answers, which need no double precision.
        items |= {task: (100 * each).astype(np.float32) for task, each in items.items() if scores[task][0].scale == 100}
        return cls(record, loops, scores, bases, items, [row for row in read_checkpoint_scores(folder) if row.headline])


def mismatch(ours: Basis, theirs: Basis) -> str:
    """How `ours` differs, worded to follow "measured with". Empty if it does not."""
    mine, others = ({sample.task: sample for sample in basis} for basis in (ours, theirs))
    if odd := mine.keys() ^ others.keys():
        return f"another choice of tasks ({some_of(sorted(odd))})"
    if odd_data := sorted(task for task in mine if mine[task].content != others[task].content):
        return "other validation data" if odd_data == [VALIDATION] else f"other task data ({some_of(odd_data)})"
    for task in sorted(mine):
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
    tokens: int  # when it has finished
    seq_len: int
    data_fingerprint: str
    code: frozenset[str]  # one hash for each state of the code that an attempt ran
    info: dict[str, Any] = field(default_factory=dict)  # run.json

    @cached_property
    def cost(self) -> Cost:
        """Building the model could need a plugin's code. A run that records no cost is older than plugins."""
        return Cost(**self.info["cost"]) if "cost" in self.info else Cost.of(skeleton(self.config.model), self.seq_len)

    @cached_property
    def flops(self) -> int:
        return self.tokens * (self.info.get("flops_per_token") or mean_flops_per_token(self.config, self.seq_len))


@dataclass
class Run:
    member: Member
    training: Training | None = None
    evaluation: Evaluation | None = None
    analysed_on: tuple[str, int] | None = None  # the data's fingerprint and the number of sequences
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
            self.training = Training(config, tokens, manifest["seq_len"], manifest["fingerprint"], code, folder.info())
        state = folder.state()
        if state != "finished":
            self.problems.append(Problem(state, self._why_unfinished()))
        elif self.training is None:
            self.problems.append(Problem("unreadable", f"{folder.path} has a model, but no record of its training"))
        return state == "finished" and self.training is not None

    def _why_unfinished(self) -> str:
        folder = self.member.run
        if not (attempts := folder.attempts()):
            return self.member.error or "training has not begun"
        step = max((row["step"] for row in folder.metrics()), default=0)
        reason = attempts[-1].reason or self.member.error
        return f"at step {step:,} of {folder.info()['steps']:,}" + (f": {reason}" if reason else "")

    def _read_evaluation(self, with_items: bool) -> None:
        folder = self.member.evaluation
        if not (folder / EVALUATION_RECORD).is_file():
            self.problems.append(Problem("not evaluated", self.member.error or "trained, but it has no scores yet"))
        elif self._is_current(record := read_record(folder), "evaluation"):
            self.evaluation = Evaluation.read(folder, record, with_items)

    def _read_analysis(self) -> None:
        if (self.member.analysis / ANALYSIS_RECORD).is_file():
            record = Analysis.open(self.member.analysis).record
            if self._is_current(record, "analysis"):
                self.analysed_on = record["data_fingerprint"], record["sequences"]

    def _read_latency(self) -> None:
        table = self.member.run.latency / latency.TABLE
        if table.is_file():
            record = read_json(table.with_name(latency.RECORD), latency.FORMAT_VERSION)
            if self._is_current(record, "latency"):
                self.timings = read_csv(table, latency.Latency, written_by="looped latency")

    def _is_current(self, record: dict[str, Any], part: str) -> bool:
        folder = self.member.run
        if not is_of_weights(record, folder.model / WEIGHTS, folder.info()["id"]):
            fault = "is of other weights than the run's"
        elif record.get("changed_code"):
            fault = "was made under changed code, which computes something else than the model was trained to"
        elif part != "latency" and has_rounded_logits(record):
            fault = "was made from logits rounded to bf16"
        else:
            return True
        self.problems.append(Problem("stale", f"its {part} {fault}, and is left out"))
        return False
