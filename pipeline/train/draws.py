"""Everything random in training, as a function of (seed, step, sample).

So the number of ranks never changes an experiment, and resuming needs only the step.
"""

import hashlib
import math
from dataclasses import dataclass

import numpy as np

from pipeline.model import MAX_LOOPS
from pipeline.train.config import RunConfig

_FEISTEL_ROUNDS = 6
_LOGNORMAL_SIGMA = 0.5


def _hash(*labels: int | str) -> int:
    """63 random bits, the same on every machine and in every version of every library."""
    return int.from_bytes(hashlib.blake2b(repr(labels).encode(), digest_size=8).digest()) >> 1


def sequence_at(position: int, sequences: int, seed: int) -> int:
    """The sequence that comes at `position` of the shuffled stream. Each pass over the data has its own order."""
    epoch, index = divmod(position, sequences)
    half = ((sequences - 1).bit_length() + 1) // 2
    mask = (1 << half) - 1
    # A Feistel network permutes a power of four; walking on until we are back in range permutes the range.
    while True:
        left, right = index >> half, index & mask
        for turn in range(_FEISTEL_ROUNDS):
            left, right = right, left ^ (_hash("order", seed, epoch, turn, right) & mask)
        index = left << half | right
        if index < sequences:
            return index


def noise_key(position: int, seed: int) -> int:
    return _hash("noise", seed, position)


@dataclass(frozen=True)
class Paths:
    """One step's loops. All ranks share them: ZeRO mixes up gradients when ranks use different parameters."""

    loops: int
    shortcut: tuple[int, ...] = ()  # LoopFormer's short path, in units of 1/loops


def draw_paths(config: RunConfig, step: int) -> Paths:
    # RandomState's streams are frozen; Generator's may change with NumPy.
    random = np.random.RandomState(divmod(_hash("paths", config.train.seed, step), 2**32))
    loops = config.model.shape.loops
    if config.train.loop_sampling == "lognormal_poisson":
        loops = 1 + random.poisson(random.lognormal(math.log(loops) - _LOGNORMAL_SIGMA**2 / 2, _LOGNORMAL_SIGMA))
    elif config.train.loop_sampling == "uniform":
        loops = random.randint(1, 2 * loops)
    loops = min(int(loops), MAX_LOOPS)
    if config.model.variant != "loopformer" or loops == 1:
        return Paths(loops)
    sizes: list[int] = []
    for steps_after in reversed(range(1, random.randint(1, loops))):
        sizes.append(int(random.randint(1, loops - sum(sizes) - steps_after + 1)))
    return Paths(loops, (*sizes, loops - sum(sizes)))
