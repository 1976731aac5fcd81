"""What can be trusted in one run's folder, and the reason for whatever cannot."""

import csv
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from pyarrow import ArrowException
from pydantic import TypeAdapter

from looped_common.errors import UserError
from looped_common.files import read_json, read_text, sha256_json
from looped_common.settings import validate
from pipeline.analyze import Analysis
from pipeline.analyze.request import RECORD as ANALYSIS_RECORD
from pipeline.evaluate import read_record
from pipeline.generate import latency
from pipeline.model.folder import WEIGHTS
from pipeline.report.evaluations import Evaluation
from pipeline.runs.freshness import identify_weights
from pipeline.runs.scores import RECORD as EVALUATION_RECORD
from pipeline.runs.study_folder import Member
from pipeline.train.config import RunConfig


class Problem(NamedTuple):
    state: str
    reason: str


class Training(NamedTuple):
    config: RunConfig
    tokens: int  # when it has finished
    seq_len: int
    data_fingerprint: str
    code: frozenset[str]  # one hash for each state of the code that an attempt ran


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
            self.training = Training(config, tokens, manifest["seq_len"], manifest["fingerprint"], code)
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
        folder = self.member.run.evaluation
        if not (folder / EVALUATION_RECORD).is_file():
            self.problems.append(Problem("not evaluated", self.member.error or "trained, but it has no scores yet"))
        elif self._is_current(record := read_record(folder), "evaluation"):
            self.evaluation = Evaluation.read(folder, record, with_items)

    def _read_analysis(self) -> None:
        folder = self.member.run.analysis
        if (folder / ANALYSIS_RECORD).is_file() and self._is_current(
            record := Analysis.open(folder).record, "analysis"
        ):
            self.analysed_on = record["data_fingerprint"], record["sequences"]

    def _read_latency(self) -> None:
        folder = self.member.run.latency
        if (folder / latency.TABLE).is_file() and self._is_current(
            read_json(folder / latency.RECORD, latency.FORMAT_VERSION), "latency"
        ):
            rows = csv.DictReader(io.StringIO(read_text(folder / latency.TABLE), newline=""))
            self.timings = TypeAdapter(list[latency.Latency]).validate_python(list(rows))

    def _is_current(self, record: dict[str, Any], part: str) -> bool:
        if self._weights_hash is None:  # deleted, to save space
            is_current = record["lineage"].get("run_id") == self.member.run.info()["id"]
        else:
            is_current = record["weights_sha256"] == self._weights_hash
        if not is_current:
            self.problems.append(Problem("stale", f"its {part} is of other weights than the run's, and is left out"))
        return is_current

    @cached_property
    def _weights_hash(self) -> str | None:
        weights = self.member.run.model / WEIGHTS
        if not weights.is_file():
            return None
        earlier = None
        with suppress(UserError):
            earlier = read_record(self.member.run.evaluation)
        return identify_weights(weights, earlier)["weights_sha256"]
