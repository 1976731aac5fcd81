"""The held-out loss as scores: that of the data and, for a mixture, that of each source."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from looped_common.files import sha256_json
from looped_common.intervals import sample_mean
from pipeline.evaluate.results import place
from pipeline.evaluate.scorer import Scorer
from pipeline.evaluate.work import UNIT_TOKENS, ByDepth, WorkUnit
from pipeline.inference.depths import Depth, Stepwise, counts_loops
from pipeline.inference.heldout import HeldOut
from pipeline.model import Layout
from pipeline.runtime.scores import SOURCE, VALIDATION, Score

_STEPWISE_UNITS = 16  # a pass over one token of each sequence needs many more sequences to keep a GPU busy


class Validation:
    def __init__(self, heldout: HeldOut) -> None:
        self.heldout = heldout
        self._spans = {is_stepwise: list(_spans(heldout, is_stepwise)) for is_stepwise in (False, True)}

    def work(self, scorer: Scorer) -> list[WorkUnit]:
        score = partial(scorer.sequence_losses, self.heldout)
        return [
            WorkUnit(key, len(span) * self.heldout.seq_len, partial(score, span), is_stepwise)
            for is_stepwise, spans in self._spans.items()
            for key, span in spans
        ]

    def tabulate(
        self, results: Mapping[str, ByDepth], loop_counts: Sequence[int], layout: Layout
    ) -> tuple[pa.Table, list[Score]]:
        """Each sequence's loss, and the scores, at each loop count."""
        heldout, tables, scores = self.heldout, [], list[Score]()
        for loops in loop_counts:
            loss, state_norm = self._collect(results, loops)
            in_whole, in_source = self._parts(loss)
            columns = {"sequence": heldout.index_of, "loops": np.full(len(heldout), loops)}
            columns |= {"loss": loss, "state_norm": state_norm}
            if heldout.mixture or not heldout.is_plain:
                columns |= {"targets": heldout.targets, "score": in_whole}
            if heldout.mixture:
                columns |= {"source": np.array([*heldout.mixture])[heldout.source_of], "source_score": in_source}
            tables.append(pa.table(columns))
            scores += self._scores(loss, loops, layout)
        return pa.concat_tables(tables), scores

    def with_loops(
        self, results: Mapping[str, ByDepth], depth: Depth, loops: int, layout: Layout
    ) -> list[tuple[Score, float]]:
        """Each score with its mean loops, of at most `loops`. The tokens' loops are averaged just as their losses."""
        losses, taken = self._collect(results, depth)
        costs = self._scores(taken if counts_loops(depth) else np.full(len(losses), loops), loops, layout)
        return list(zip(self._scores(losses, loops, layout), (cost.value for cost in costs), strict=True))

    def _collect(self, results: Mapping[str, ByDepth], depth: Depth) -> np.ndarray:
        return np.concatenate([results[key][depth] for key, _ in self._spans[isinstance(depth, Stepwise)]]).T

    def _parts(self, losses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each sequence's first-order part in the whole loss, and in its source's. Their spread gives the intervals."""
        heldout, owner = self.heldout, self.heldout.source_of
        with np.errstate(invalid="ignore"):  # a loss may be infinite
            of_source = heldout.source_losses(losses)[owner]
            deviations = heldout.target_weights * (losses - of_source)
        scales = np.bincount(owner) / heldout.shares
        return heldout.loss(losses) + len(heldout) * deviations, of_source + scales[owner] * deviations

    def _scores(self, losses: np.ndarray, loops: int, layout: Layout) -> Iterator[Score]:
        heldout, (in_whole, in_source) = self.heldout, self._parts(losses)
        is_cut = [source.count < len(source.reader) for source in heldout.sources]

        def score(task: str, kind: str, value: float, parts: np.ndarray, rows: np.ndarray, partial: bool) -> Score:
            _, low, high = sample_mean(parts[rows])
            facts: dict[str, Any] = {"n": int(rows.sum()), "non_finite": int((~np.isfinite(losses[rows])).sum())}
            facts |= {"metric": "loss", "headline": True, "partial": partial, **place(loops, layout)}
            return Score(task, kind=kind, value=value, ci_low=low, ci_high=high, **facts)

        yield score(VALIDATION, VALIDATION, heldout.loss(losses), in_whole, np.ones(len(heldout), bool), any(is_cut))
        for number, (name, value) in enumerate(
            zip(heldout.mixture, heldout.source_losses(losses).tolist(), strict=False)
        ):
            yield score(f"{VALIDATION}/{name}", SOURCE, value, in_source, heldout.source_of == number, is_cut[number])


def _spans(heldout: HeldOut, is_stepwise: bool) -> Iterator[tuple[str, range]]:
    """Each unit of work lies within one source, so that other mixtures of that source reuse it."""
    step, first = max(UNIT_TOKENS // heldout.seq_len, 1) * (_STEPWISE_UNITS if is_stepwise else 1), 0
    manner = [*([] if heldout.is_plain else [heldout.mask_documents]), *(["stepwise"] if is_stepwise else [])]
    for source in heldout.sources:
        for start in range(0, source.count, step):
            stop = min(start + step, source.count)
            key = sha256_json([source.reader.manifest.fingerprint, start, stop, *manner])
            yield key, range(first + start, first + stop)
        first += source.count
