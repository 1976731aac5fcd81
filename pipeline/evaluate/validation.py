"""The loss on a data folder's validation split."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import torch

from data_prep import ShardReader
from looped_common.files import sha256_json
from looped_common.intervals import sample_mean
from pipeline.evaluate.scorer import Scorer
from pipeline.evaluate.work import PIECE_TOKENS, ByLoops, Piece
from pipeline.model import Layout
from pipeline.runs.scores import VALIDATION, Score


class Validation:
    """The first `count` sequences of a validation split."""

    def __init__(self, reader: ShardReader, count: int | None) -> None:
        self.reader, self.fingerprint, self.length = reader, reader.manifest.fingerprint, reader.manifest.seq_len
        self.count = min(count or len(reader), len(reader))
        step = max(PIECE_TOKENS // self.length, 1)
        spans = [range(start, min(start + step, self.count)) for start in range(0, self.count, step)]
        self._spans = {sha256_json([self.fingerprint, span.start, span.stop]): span for span in spans}

    def pieces(self, scorer: Scorer) -> list[Piece]:
        def score(span: range, loop_counts: Sequence[int]) -> ByLoops:
            return scorer.sequence_losses(torch.from_numpy(self.reader.read(np.asarray(span))), loop_counts)

        return [Piece(key, len(span) * self.length, partial(score, span)) for key, span in self._spans.items()]

    def tabulate(
        self, results: Mapping[str, ByLoops], loop_counts: Sequence[int], layout: Layout
    ) -> tuple[pa.Table, list[Score]]:
        """Each sequence's loss, and their mean, at each loop count."""
        tables, scores = [], []
        for loops in loop_counts:
            loss, state_norm = np.concatenate([results[key][loops] for key in self._spans]).T
            index = {"sequence": np.arange(self.count), "loops": np.full(self.count, loops)}
            tables.append(pa.table(index | {"loss": loss, "state_norm": state_norm}))
            mean = sample_mean(loss)
            scores.append(
                Score(
                    task=VALIDATION,
                    loops=loops,
                    depth=layout.executed_depth(loops),
                    metric="loss",
                    value=mean.value,
                    n=self.count,
                    ci_low=mean.low,
                    ci_high=mean.high,
                    regime=layout.regime(loops),
                    kind=VALIDATION,
                    headline=True,
                    partial=self.count < len(self.reader),
                    non_finite=int((~np.isfinite(loss)).sum()),
                )
            )
        return pa.concat_tables(tables), scores
