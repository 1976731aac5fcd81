"""What training costs: FLOPs, the rate reached, and the memory that one rank needs."""

import time
from collections import deque
from dataclasses import dataclass
from functools import cache
from statistics import median

import torch

from pipeline.devices import Ranks, chunk_rows, peak_flops, peak_memory
from pipeline.model import LoopedLM
from pipeline.model.cost import block_matrices, count_parameters, forward_flops_per_token, skeleton
from pipeline.train.batches import BatchShape
from pipeline.train.config import RunConfig
from pipeline.train.draws import Paths
from pipeline.train.optimizer import parameter_groups

_peak_flops = cache(peak_flops)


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


BUCKET_ELEMENTS = 50_000_000
_FP32 = 4
# What a worker holds before it has a model: the libraries on a CPU, the CUDA context and NCCL's buffers on a GPU.
_RUNTIME = {"cpu": 600e6, "cuda": 1.5e9}


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    runtime: int

    @property
    def total(self) -> int:
        return sum(vars(self).values())


def optimizer_state_bytes(model: LoopedLM, config: RunConfig) -> int:
    groups = parameter_groups(model, config.optim)
    return _FP32 * sum(p.numel() * (1 if name == "muon" else 2) for name in groups for p in groups[name].values())


def estimate_memory(model: LoopedLM, config: RunConfig, seq_len: int, ranks: int, device: str) -> Memory:
    train, shape = config.train, BatchShape.derive(config.train, ranks)
    whole, stage = _FP32 * count_parameters(model), train.zero_stage
    shard, bucket = whole // ranks, min(_FP32 * BUCKET_ELEMENTS, whole)
    in_bf16 = train.precision == "bf16" or (train.precision == "auto" and device == "cuda")
    return Memory(
        # ZeRO steps a copy of this rank's shard. Stage 3 gathers whole layers as it needs them, and keeps the core.
        weights=whole + (shard if stage else 0),
        gradients=whole if stage == 0 else shard + bucket + (whole if stage == 1 else 0),
        optimizer=optimizer_state_bytes(model, config) // (ranks if stage else 1),
        activations=_activations(model, config, shape.micro_batch * seq_len, 2 if in_bf16 else _FP32, device),
        runtime=int(_RUNTIME[device]),
    )


def _activations(model: LoopedLM, config: RunConfig, tokens: int, size: int, device: str) -> int:
    """What the backward pass keeps, where a product's inputs and outputs take `size` bytes an element."""
    widths, train, layout = model.config, config.train, model.layout
    queries, keys = (heads * widths.head_dim for heads in (widths.num_attention_heads, widths.num_key_value_heads))
    state = tokens * widths.hidden_size * _FP32
    block = 4 * state + tokens * size * (2 * widths.hidden_size + 2 * queries + 2 * keys + 4 * widths.intermediate_size)
    if widths.qk_norm:
        block += 2 * tokens * _FP32 * (queries + keys)
    if size < _FP32:  # each execution casts the weights afresh
        block += size * sum(matrix.numel() for matrix in block_matrices(model.core[0]))

    # Sampled counts have a long tail; this covers twice K.
    loops = layout.loops * (1 if train.loop_sampling == "fixed" else 2)
    loops = min(loops, train.backprop_loops or loops) + (loops - 1 if widths.variant == "loopformer" else 0)
    blocks = layout.executed_depth(loops)
    adapters = state * ((model.initial is not None) + (model.time is not None))
    adapters += state * widths.history_window * (model.history is not None)
    kept = {
        "none": blocks * block + loops * adapters,
        "loop": (loops + layout.prelude + layout.coda) * state + layout.core * block + adapters,
        "block": blocks * state + block + loops * adapters,
    }[train.recompute]
    logits = min(chunk_rows(widths.vocab_size, torch.device(device)), tokens) * widths.vocab_size
    head_gradient = _FP32 * widths.vocab_size * widths.hidden_size
    return kept + 4 * state + head_gradient + logits * (size if size == _FP32 else size + _FP32)
