"""The executed blocks of a pass, and the pairs of them that the summaries cover."""

from collections.abc import Collection, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from looped_common.errors import UserError
from pipeline.model import Layout

PAPER_LAGS = range(1, 7)


class Occurrence(NamedTuple):
    part: str
    loop: int  # from 1; the prelude counts as loop 0 and the coda as loop r + 1
    layer: int


class ExecutedBlocks:
    """Pairs are [source, target] matrices over the executed blocks, of which only source < target counts."""

    def __init__(self, layout: Layout, loops: int) -> None:
        self.layout, self.loops = layout, loops
        self.occurrences = [
            *(Occurrence("prelude", 0, layer) for layer in range(layout.prelude)),
            *(Occurrence("core", loop, layer) for loop in range(1, loops + 1) for layer in range(layout.core)),
            *(Occurrence("coda", loops + 1, layer) for layer in range(layout.coda)),
        ]
        loop = np.array([occurrence.loop for occurrence in self.occurrences])
        beyond = (loop > layout.loops) & (loop <= loops)
        self.lag = loop[None, :] - loop[:, None]
        self.beyond_horizon = np.triu(beyond[:, None] & beyond[None, :], 1)
        self.lags: list[int] = np.unique(self.lag[self.beyond_horizon]).tolist()

    def __len__(self) -> int:
        return len(self.occurrences)

    def at_lags(self, lags: Collection[int]) -> np.ndarray:
        """The pairs of core blocks at these lags whose two ends both lie beyond the training horizon."""
        return self.beyond_horizon & np.isin(self.lag, list(lags))

    def pairings(self, lags: Collection[int]) -> dict[tuple[int, int], np.ndarray]:
        """`at_lags`, split by which shared block is skipped and which responds."""
        layer = np.array([occurrence.layer for occurrence in self.occurrences])
        chosen, shared = self.at_lags(lags), range(self.layout.core)
        groups = {(a, b): chosen & (layer[:, None] == a) & (layer[None, :] == b) for a in shared for b in shared}
        return {pairing: pairs for pairing, pairs in groups.items() if pairs.any()}

    def summary_lags(self, wanted: Sequence[int] | None) -> list[int]:
        """`wanted`, which must all exist; by default, as many of the paper's lags as do."""
        if wanted is None:
            return [lag for lag in PAPER_LAGS if lag in self.lags]
        if missing := sorted(set(wanted) - set(self.lags)):
            raise UserError(f"lags: {self.why_missing(missing[-1])}")
        return sorted(set(wanted))

    def why_missing(self, lag: int) -> str:
        horizon = self.layout.loops
        if lag == 0 and self.layout.core == 1:
            return "a core of one block has no pair at lag 0; start from lag 1"
        return (
            f"at {self.loops} loops, no pair of blocks beyond K={horizon} has lag {lag}; "
            f"that takes --loops {horizon + 1 + lag} or more"
        )


def describe_numbers(numbers: Sequence[int]) -> str:
    """Rising numbers as `1–4, 7`."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def describe_lags(lags: Sequence[int]) -> str:
    return f"{'lag' if len(lags) == 1 else 'lags'} {describe_numbers(lags)}"
