"""Tokens per second and model FLOPs utilisation."""

import resource
import sys
import time
from collections import deque
from statistics import median

import torch

from pipeline.model import LoopedLM, ModelConfig
from pipeline.model.cost import forward_flops_per_token
from pipeline.runtime.ranks import Ranks
from pipeline.train.config import RunConfig
from pipeline.train.draws import Paths

# Dense bf16 TFLOP/s from the makers' data sheets. The first name found in the device's name applies.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


def peak_flops(device: torch.device, precision: str) -> float:
    """One rank's limit: the data sheet's where we know it, else the measured rate of a large product."""
    on_gpu = device.type == "cuda"
    if on_gpu and precision == "bf16":
        for name, tflops in PEAK_TFLOPS.items():
            if name in torch.cuda.get_device_name(device):
                return tflops * 1e12
    size = 8192 if on_gpu else 768
    matrix = torch.ones(size, size, device=device, dtype=torch.bfloat16 if on_gpu and precision == "bf16" else None)
    seconds = []
    for _ in range(5):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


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


def peak_memory(device: torch.device) -> int:
    """The most bytes that this rank has held."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Meter:
    """Times each step, leaving out validation and saving."""

    def __init__(self, config: RunConfig, seq_len: int, precision: str, ranks: Ranks) -> None:
        self._train, self._seq_len, self._device = config.train, seq_len, ranks.device
        self._model = skeleton(config.model)
        stated = config.train.peak_tflops
        self._peak = ranks.size * (stated * 1e12 if stated else peak_flops(ranks.device, precision))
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
