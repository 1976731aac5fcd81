"""Everything random in training, as a function of (seed, step, sample).

So the number of ranks never changes an experiment, and resuming needs only the step.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache

import numpy as np

from pipeline.model import MAX_LOOPS, ModelConfig
from pipeline.train.settings import TrainSettings

_FEISTEL_ROUNDS = 6
_LOGNORMAL_SIGMA = 0.5
_LONGEST_PERIOD = 100_000


def _hash(*labels: int | str) -> int:
    """63 random bits, the same on every machine and in every version of every library."""
    return int.from_bytes(hashlib.blake2b(repr(labels).encode(), digest_size=8).digest()) >> 1


def sequence_at(position: int, sequences: int, seed: int) -> int:
    """The sequence that comes at `position` of the shuffled stream. Each pass over the data has its own order."""
    epoch, index = divmod(position, sequences)
    half = ((sequences - 1).bit_length() + 1) // 2
    mask = (1 << half) - 1
    # A Feistel network permutes a power of four; cycle walking makes that a permutation of the range.
    while True:
        left, right = index >> half, index & mask
        for turn in range(_FEISTEL_ROUNDS):
            left, right = right, left ^ (_hash("order", seed, epoch, turn, right) & mask)
        index = left << half | right
        if index < sequences:
            return index


class Blend:
    """Which source each position of the stream draws on: one period of an even interleaving, repeated."""

    def __init__(self, weights: Sequence[float]) -> None:
        self._order = _interleave(_whole_parts(weights))
        self._before = np.zeros((len(self._order) + 1, len(weights)), np.int64)
        np.cumsum(self._order[:, None] == np.arange(len(weights)), 0, out=self._before[1:])

    def source_at(self, position: int) -> int:
        return int(self._order[position % len(self._order)])

    def count(self, source: int, position: int) -> int:
        """How many of the positions before this one draw on `source`."""
        periods, rest = divmod(position, len(self._order))
        return periods * int(self._before[-1, source]) + int(self._before[rest, source])


def _whole_parts(weights: Sequence[float]) -> tuple[int, ...]:
    exact = [Fraction(str(weight)) for weight in weights]
    shares = [weight / sum(exact) for weight in exact]
    period = min(math.lcm(*(share.denominator for share in shares)), _LONGEST_PERIOD)
    return tuple(max(round(share * period), 1) for share in shares)


@cache
def _interleave(parts: tuple[int, ...]) -> np.ndarray:
    """Tijdeman's rule: of the k sources that are far enough behind, take the one whose next turn is due first.

    No source is then ever more than 1 − 1/(2k − 2) from its share.
    """
    period, unit = sum(parts), max(2 * len(parts) - 2, 1)
    taken, order = [0] * len(parts), []
    for time in range(1, period + 1):
        behind = (
            source for source, part in enumerate(parts) if unit * (time * part - period * taken[source]) >= period
        )
        order.append(chosen := min(behind, key=lambda source: (unit * (taken[source] + 1) - 1) / parts[source]))
        taken[chosen] += 1
    return np.array(order)


def noise_key(position: int, seed: int) -> int:
    return _hash("noise", seed, position)


@dataclass(frozen=True)
class Paths:
    """One step's loops. All ranks share them: ZeRO mixes up gradients when ranks use different parameters."""

    loops: int
    shortcut: tuple[int, ...] = ()  # LoopFormer's short path, in units of 1/loops


def draw_paths(model: ModelConfig, train: TrainSettings, steps: Iterable[int], last_step: int) -> Iterator[Paths]:
    return draw_loops(model.shape.loops, train, steps, last_step, model.part("variant").trains_short_path)


def draw_loops(
    horizon: int, train: TrainSettings, steps: Iterable[int], last_step: int, with_shortcut: bool = False
) -> Iterator[Paths]:
    """Without the model, whose plugins may not be loaded."""
    random = np.random.RandomState()  # RandomState's streams are frozen; Generator's may change with NumPy
    ramp = math.ceil(train.loop_ramp * last_step)
    for step in steps:
        random.seed(divmod(_hash("paths", train.seed, step), 2**32))
        mean = horizon if step > ramp else max(math.ceil(horizon * (step - 1) / ramp), 1)
        yield _draw(random, train.loop_sampling, mean, with_shortcut)


def _draw(random: np.random.RandomState, sampling: str, loops: int, with_shortcut: bool) -> Paths:
    if sampling == "lognormal_poisson":
        loops = 1 + random.poisson(random.lognormal(math.log(loops) - _LOGNORMAL_SIGMA**2 / 2, _LOGNORMAL_SIGMA))
    elif sampling == "uniform":
        loops = random.randint(1, 2 * loops)
    loops = min(int(loops), MAX_LOOPS)
    if not with_shortcut or loops == 1:
        return Paths(loops)
    sizes: list[int] = []
    for steps_after in reversed(range(1, random.randint(1, loops))):
        sizes.append(int(random.randint(1, loops - sum(sizes) - steps_after + 1)))
    return Paths(loops, (*sizes, loops - sum(sizes)))
