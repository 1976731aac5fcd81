"""Tokens per second and model FLOPs utilisation."""

import time
from collections import deque
from functools import cache
from statistics import median

import torch

from pipeline.model import LoopedLM, ModelConfig
from pipeline.model.cost import forward_flops_per_token
from pipeline.runtime.hardware import peak_flops, peak_memory
from pipeline.runtime.ranks import Ranks
from pipeline.train.config import RunConfig
from pipeline.train.draws import Paths

_peak_flops = cache(peak_flops)


def skeleton(config: ModelConfig) -> LoopedLM:
    """The model's shapes, without its memory."""
    with torch.device("meta"):
        return LoopedLM(config)


def training_flops_per_token(model: LoopedLM, seq_len: int, paths: Paths, backprop_loops: int | None) -> int:
    """Forward and backward, without recomputation. A backward pass costs twice its forward."""
    total = 0
    for loops in filter(None, (paths.loops, len(paths.shortcut))):
        total += forward_flops_per_token(model, seq_len, loops)
        total += 2 * forward_flops_per_token(model, seq_len, min(loops, backprop_loops or loops))
    return total


class Meter:
    """Times each step, leaving out validation and saving."""

    def __init__(self, config: RunConfig, seq_len: int, precision: str, ranks: Ranks) -> None:
        self._train, self._seq_len, self._device = config.train, seq_len, ranks.device
        self._model = skeleton(config.model)
        stated = config.train.peak_tflops
        self._peak = ranks.size * (stated * 1e12 if stated else _peak_flops(ranks.device, precision))
        self._recent: deque[float] = deque(maxlen=25)

    def start(self) -> None:
        self._began = time.perf_counter()

    def measure(self, step: int, paths: Paths) -> dict[str, float]:
        seconds = time.perf_counter() - self._began
        self._recent.append(seconds)
        tokens = self._train.global_batch * self._seq_len
        flops = tokens * training_flops_per_token(self._model, self._seq_len, paths, self._train.backprop_loops)
        return {
            "tokens": step * tokens,
            "seconds": seconds,
            "tokens_per_second": tokens / seconds,
            "mfu": flops / seconds / self._peak,
            "peak_memory": peak_memory(self._device),
            "time": time.time(),
        }

    @property
    def seconds_per_step(self) -> float:
        return median(self._recent)
