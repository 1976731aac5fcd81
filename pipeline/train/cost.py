"""What training costs in FLOPs, and the rate that it reaches."""

import math
import time
from collections import Counter, deque
from functools import cache
from statistics import median
from typing import NamedTuple

import torch

from looped_common import limits
from looped_common.errors import UserError
from pipeline.model.cost import Cost, model_cost
from pipeline.runtime.devices import Ranks, peak_flops, peak_memory
from pipeline.train.config import RunConfig
from pipeline.train.draws import Paths, draw_paths

_SAMPLED_STEPS = 2000
_RAMP_ROUNDS = 4  # where a fork enters its ramp depends on its length, which depends on where it enters
_peak_flops = cache(peak_flops)


def training_flops_per_token(config: RunConfig, cost: Cost, paths: Paths) -> int:
    """Forward and backward, without recomputation. A backward pass costs twice its forward."""
    total = 0
    for loops in filter(None, (paths.loops, len(paths.shortcut))):
        read_outs, kept = config.objective().read_outs(loops), min(loops, config.train.backprop_loops or loops)
        total += cost.forward_flops(loops, read_outs) + 2 * cost.forward_flops(kept, read_outs)
    return total


def typical_paths(config: RunConfig) -> list[Paths]:
    """The paths of a long run with these settings, in order. They are the same for every seed."""
    train, steps = config.train.model_copy(update={"seed": 0}), _SAMPLED_STEPS if varies_by_step(config) else 1
    return list(draw_paths(config.model, train, range(1, steps + 1), steps))


def mean_flops_per_token(config: RunConfig, seq_len: int, begin: float = 0, end: float = 1) -> int:
    """The mean over the loop counts that a long run draws, between two fractions of its length."""
    cost, paths = model_cost(config.model, seq_len), typical_paths(config)
    if config.train.loop_ramp:  # otherwise every part of the run draws alike
        paths = paths[min(int(begin * len(paths)), len(paths) - 1) : math.ceil(end * len(paths))]
    total = sum(times * training_flops_per_token(config, cost, each) for each, times in Counter(paths).items())
    return round(total / len(paths))


def varies_by_step(config: RunConfig) -> bool:
    train = config.train
    return train.loop_sampling != "fixed" or train.loop_ramp > 0 or config.model.part("variant").trains_short_path


class Inherited(NamedTuple):
    """The steps that a fork takes over, and what they cost its parents."""

    steps: int = 0
    flops: int = 0


def training_flops(config: RunConfig, seq_len: int, steps: int, inherited: Inherited, until: int | None = None) -> int:
    """What the weights of a run of `steps` have cost by its end, or by step `until`."""
    until = steps if until is None else until
    rate = mean_flops_per_token(config, seq_len, inherited.steps / steps, until / steps)
    return inherited.flops + (until - inherited.steps) * config.train.global_batch * seq_len * rate


def total_steps(config: RunConfig, seq_len: int, inherited: Inherited | None = None) -> int | None:
    train = config.train
    steps = math.ceil(train.tokens / (train.global_batch * seq_len)) if train.tokens else train.steps
    if train.flops:
        steps = _steps_within(train.flops, config, seq_len, inherited or Inherited())
    limits.check_limit("the steps that train.steps, train.tokens or train.flops asks for", steps or 0, limits.STEPS)
    return steps


def _steps_within(budget: float, config: RunConfig, seq_len: int, inherited: Inherited) -> int:
    if budget <= inherited.flops:
        raise UserError(f"train.flops: counts the {inherited.flops:.3g} that train.fork_from has cost; give more")
    begin = 0.0
    for _ in range(_RAMP_ROUNDS if config.train.loop_ramp else 1):
        tokens = (budget - inherited.flops) / mean_flops_per_token(config, seq_len, begin)
        steps = inherited.steps + math.ceil(tokens / (config.train.global_batch * seq_len))
        begin = inherited.steps / steps
    return steps


class Meter:
    """Times each step, leaving out validation and saving."""

    def __init__(self, config: RunConfig, seq_len: int, precision: str, ranks: Ranks) -> None:
        self._config, self._device = config, ranks.device
        self._cost, self._tokens = model_cost(config.model, seq_len), config.train.global_batch * seq_len
        stated = config.train.peak_tflops
        self._peak = ranks.size * (stated * 1e12 if stated else _peak_flops(ranks.device, precision))
        self._recent: deque[float] = deque(maxlen=25)

    def start(self) -> None:
        self._began = time.perf_counter()

    def measure(self, step: int, paths: Paths) -> dict[str, float]:
        seconds = time.perf_counter() - self._began
        self._recent.append(seconds)
        flops = self._tokens * training_flops_per_token(self._config, self._cost, paths)
        return {
            "tokens": step * self._tokens,
            "seconds": seconds,
            "tokens_per_second": self._tokens / seconds,
            "mfu": flops / seconds / self._peak,
            "peak_memory": peak_memory(self._device),
            **({"peak_allocated": torch.cuda.max_memory_allocated()} if self._device.type == "cuda" else {}),
            "time": time.time(),
        }

    @property
    def seconds_per_step(self) -> float:
        return median(self._recent)
