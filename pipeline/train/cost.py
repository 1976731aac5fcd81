"""What training costs in FLOPs, and the rate that it reaches."""

import math
import time
from collections import Counter, deque
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch

from looped_common import limits
from looped_common.errors import UserError
from pipeline.model.cost import backward_work, model_cost
from pipeline.runtime.devices import Ranks, peak_flops, peak_memory
from pipeline.runtime.run_folder import RunFolder
from pipeline.train.config import RunConfig
from pipeline.train.draws import Paths, draw_paths
from pipeline.train.freezing import trainable_parameters
from pipeline.train.teacher import describe_teacher, has_teacher

_SAMPLED_STEPS = 2000
_RAMP_ROUNDS = 4  # where a fork enters its ramp depends on its length, which depends on where it enters
_peak_flops = cache(peak_flops)


class StepCost:
    """The FLOPs of training on one token, forward and backward and without recomputation, with any teacher's."""

    def __init__(self, config: RunConfig, seq_len: int) -> None:
        self._train, self._objective = config.train, config.objective()
        self._cost, self._teacher = model_cost(config.model, seq_len), teacher_flops(config, seq_len)
        names = trainable_parameters(config.skeleton()) if config.train.trainable else ()
        self._backward = partial(backward_work, config.model, seq_len, names)

    def __call__(self, paths: Paths) -> int:
        total = self._teacher
        for loops in filter(None, (paths.loops, len(paths.shortcut))):
            read_outs, kept = self._objective.read_outs(loops), min(loops, self._train.backprop_loops or loops)
            total += self._cost.forward_flops(loops, read_outs)
            if self._train.trainable:
                total += self._backward(kept < loops).flops(kept, read_outs)
            else:  # each product has two operands, and each gets a gradient
                total += 2 * self._cost.forward_flops(kept, read_outs)
        return total


def teacher_flops(config: RunConfig, seq_len: int) -> int:
    """For one token. A run's record stands in for a teacher that has gone; one that is still to come counts as 0."""
    if has_teacher(config):
        return describe_teacher(config, seq_len)["flops_per_token"]
    if config.train.teacher and config.run.dir and (run := RunFolder(Path(config.run.dir))).exists():
        return (run.info()["teacher"] or {}).get("flops_per_token", 0)
    return 0


def typical_paths(config: RunConfig) -> list[Paths]:
    """The paths of a long run with these settings, in order. They are the same for every seed."""
    train, steps = config.train.model_copy(update={"seed": 0}), _SAMPLED_STEPS if varies_by_step(config) else 1
    return list(draw_paths(config.model, train, range(1, steps + 1), steps))


def mean_flops_per_token(config: RunConfig, seq_len: int, begin: float = 0, end: float = 1) -> int:
    """The mean over the loop counts that a long run draws, between two fractions of its length."""
    cost, paths = StepCost(config, seq_len), typical_paths(config)
    if config.train.loop_ramp:  # otherwise every part of the run draws alike
        paths = paths[min(int(begin * len(paths)), len(paths) - 1) : math.ceil(end * len(paths))]
    total = sum(times * cost(each) for each, times in Counter(paths).items())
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
        self._device = ranks.device
        self._cost, self._tokens = StepCost(config, seq_len), config.train.global_batch * seq_len
        stated = config.train.peak_tflops
        self._peak = ranks.size * (stated * 1e12 if stated else _peak_flops(ranks.device, precision))
        self._recent: deque[float] = deque(maxlen=25)

    def start(self) -> None:
        self._began = time.perf_counter()

    def measure(self, step: int, paths: Paths) -> dict[str, float]:
        seconds = time.perf_counter() - self._began
        self._recent.append(seconds)
        flops = self._tokens * self._cost(paths)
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
