"""Parameter and FLOP counts. They work on a model built on the meta device."""

import torch
from torch import nn

from .config import ModelConfig
from .looped_lm import LoopedLM


def count_parameters(*modules: nn.Module) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def block_matrices(*blocks: nn.Module) -> list[nn.Parameter]:
    return [parameter for block in blocks for parameter in block.parameters() if parameter.ndim == 2]


def forward_flops_per_token(model: LoopedLM, seq_len: int, loops: int | None = None) -> int:
    """Two FLOPs per multiply-add of every executed product, with attention counted as causal. Training is 3× this."""
    config, layout = model.config, model.layout
    loops = layout.loops if loops is None else loops
    block = sum(matrix.numel() for matrix in block_matrices(model.core[0]))
    block += config.num_attention_heads * config.head_dim * seq_len  # scores and values, over half the keys each
    total = layout.executed_depth(loops) * block + config.hidden_size * config.vocab_size
    total += loops * sum(adapter.macs_per_token() for adapter in (model.initial, model.time) if adapter is not None)
    if model.history is not None:
        lag_uses = sum(min(config.history_window, max(loop - 1, 0)) for loop in range(loops))
        total += lag_uses * model.history.macs_per_token() // config.history_window
    return 2 * total


def skeleton(config: ModelConfig) -> LoopedLM:
    """The model's shapes, without its memory."""
    with torch.device("meta"):
        return LoopedLM(config)
