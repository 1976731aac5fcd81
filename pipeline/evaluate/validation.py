"""The loss on a data folder's validation split."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from data_prep import IGNORE, ShardReader
from looped_common.files import sha256_json
from looped_common.intervals import sample_mean
from pipeline.evaluate.depths import Depth, Exit
from pipeline.evaluate.results import Metric, at_exit, place
from pipeline.evaluate.scorer import Scorer
from pipeline.evaluate.work import PIECE_TOKENS, ByDepth, Piece
from pipeline.model import Layout, ModelFolder
from pipeline.runs.scores import VALIDATION, ExitScore, Score


class Validation:
    """The first `count` sequences of a validation split."""

    def __init__(self, reader: ShardReader, count: int | None) -> None:
        self.reader, self.fingerprint, self.length = reader, reader.manifest.fingerprint, reader.manifest.seq_len
        self.count = min(count or len(reader), len(reader))
        step = max(PIECE_TOKENS // self.length, 1)
        spans = [range(start, min(start + step, self.count)) for start in range(0, self.count, step)]
        self._spans = {sha256_json([self.fingerprint, span.start, span.stop]): span for span in spans}

    def caveats(self, model: ModelFolder) -> Iterator[str]:
        if self.length > (context := model.config.context_length):
            yield f"its sequences are longer than the model's context, {context} tokens"
        if model.lineage.get("recipe", {}).get("data.mask_documents"):
            yield "documents see those before them here, as for every model, though this one was trained with masks"

    def pieces(self, scorer: Scorer) -> list[Piece]:
        return [
            Piece(key, len(span) * self.length, partial(scorer.sequence_losses, self.reader, span))
            for key, span in self._spans.items()
        ]

    def tabulate(
        self, results: Mapping[str, ByDepth], loop_counts: Sequence[int], layout: Layout
    ) -> tuple[pa.Table, list[Score]]:
        """Each sequence's loss, and the mean over all targets, at each loop count."""
        tables, scores = [], []
        for loops in loop_counts:
            loss, state_norm = self._collect(results, loops)
            mean = self._mean(loss)
            columns = {"sequence": np.arange(self.count), "loops": np.full(self.count, loops)}
            columns |= {"loss": loss, "state_norm": state_norm}
            if self.reader.manifest.has_labels:
                columns |= {"targets": self._targets, "score": mean.parts}
            tables.append(pa.table(columns))
            scores.append(self._score(loss, loops, layout))
        return pa.concat_tables(tables), scores

    def score_exit(self, results: Mapping[str, ByDepth], depth: Exit, layout: Layout) -> ExitScore:
        loss, loops = self._collect(results, depth)
        mean_loops = self._mean(loops).estimate.value
        return at_exit(self._score(loss, layout.loops, layout), depth.threshold, mean_loops, layout)

    def _collect(self, results: Mapping[str, ByDepth], depth: Depth) -> np.ndarray:
        return np.concatenate([results[key][depth] for key in self._spans]).T

    @cached_property
    def _targets(self) -> np.ndarray:
        """How many each labelled sequence has."""
        return np.concatenate([(self.reader.samples(span).labels != IGNORE).sum(1) for span in self._spans.values()])

    def _mean(self, by_sequence: np.ndarray) -> Metric:
        if self.reader.manifest.has_labels:
            return Metric.ratio(by_sequence * self._targets, self._targets)
        return Metric(by_sequence, sample_mean(by_sequence))

    def _score(self, loss: np.ndarray, loops: int, layout: Layout) -> Score:
        value, low, high = self._mean(loss).estimate
        return Score(
            task=VALIDATION,
            metric="loss",
            value=value,
            n=self.count,
            ci_low=low,
            ci_high=high,
            kind=VALIDATION,
            headline=True,
            partial=self.count < len(self.reader),
            non_finite=int((~np.isfinite(loss)).sum()),
            **place(loops, layout),
        )
