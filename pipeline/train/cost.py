"""What training costs in FLOPs, and the rate that it reaches."""

import math
import time
from collections import Counter, deque
from functools import cache
from statistics import median

import torch

from looped_common import limits
from pipeline.devices import Ranks, peak_flops, peak_memory
from pipeline.model.cost import Cost, skeleton
from pipeline.train.config import RunConfig
from pipeline.train.draws import Paths, draw_paths

_SAMPLED_STEPS = 2000
_peak_flops = cache(peak_flops)


def training_flops_per_token(config: RunConfig, cost: Cost, paths: Paths) -> int:
    """Forward and backward, without recomputation. A backward pass costs twice its forward."""
    total = 0
    for loops in filter(None, (paths.loops, len(paths.shortcut))):
        read_outs, kept = config.objective().read_outs(loops), min(loops, config.train.backprop_loops or loops)
        total += cost.forward_flops(loops, read_outs) + 2 * cost.forward_flops(kept, read_outs)
    return total


def mean_flops_per_token(config: RunConfig, seq_len: int) -> int:
    """Over the loop counts that such a run draws. It is the same for every seed."""
    cost, train = Cost.of(skeleton(config.model), seq_len), config.train.model_copy(update={"seed": 0})
    steps = _SAMPLED_STEPS if varies_by_step(config) else 1
    drawn = Counter(draw_paths(config.model, train, range(1, steps + 1), steps))
    return round(sum(times * training_flops_per_token(config, cost, paths) for paths, times in drawn.items()) / steps)


def varies_by_step(config: RunConfig) -> bool:
    train = config.train
    return train.loop_sampling != "fixed" or train.loop_ramp > 0 or config.model.part("variant").trains_short_path


def total_steps(config: RunConfig, seq_len: int) -> int | None:
    train = config.train
    tokens = train.flops / mean_flops_per_token(config, seq_len) if train.flops else train.tokens
    steps = math.ceil(tokens / (train.global_batch * seq_len)) if tokens else train.steps
    limits.check_limit("the steps that train.steps, train.tokens or train.flops asks for", steps or 0, limits.STEPS)
    return steps


class Meter:
    """Times each step, leaving out validation and saving."""

    def __init__(self, config: RunConfig, seq_len: int, precision: str, ranks: Ranks) -> None:
        self._config, self._device = config, ranks.device
        self._cost, self._tokens = Cost.of(skeleton(config.model), seq_len), config.train.global_batch * seq_len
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
