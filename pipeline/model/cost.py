"""Parameter and FLOP counts. They work on a model built on the meta device."""

from dataclasses import dataclass

import torch
from torch import nn

from .config import ModelConfig
from .looped_lm import LoopedLM


def count_parameters(*modules: nn.Module) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def block_matrices(*blocks: nn.Module) -> list[nn.Parameter]:
    return [parameter for block in blocks for parameter in block.parameters() if parameter.ndim == 2]


@dataclass(frozen=True)
class Cost:
    """A model's size and work. A run stores it, so that a report need not run the model's plugins."""

    parameters: int
    adapter_parameters: int
    embedding_parameters: int  # with the head
    loop_parameters: int  # the core and its adapters
    # Multiply-adds for one token, with attention counted as causal.
    prelude: int
    loop: int
    lag: int
    read_out: int  # the coda and the head
    history_window: int

    @classmethod
    def of(cls, model: LoopedLM, seq_len: int) -> "Cost":
        config, history = model.config, model.history
        attention = config.num_attention_heads * config.head_dim * seq_len  # scores and values, over half the keys each

        def macs(blocks: nn.ModuleList) -> int:
            return sum(matrix.numel() for matrix in block_matrices(*blocks)) + len(blocks) * attention

        return cls(
            parameters=count_parameters(model),
            adapter_parameters=count_parameters(*model.adapters),
            embedding_parameters=count_parameters(nn.ModuleList([model.embed_tokens, model.lm_head])),
            loop_parameters=count_parameters(model.core, *model.adapters),
            prelude=macs(model.prelude),
            loop=macs(model.core) + sum(each.macs_per_token() for each in model.adapters if each is not history),
            lag=0 if history is None else history.macs_per_token() // config.history_window,
            read_out=macs(model.coda) + config.hidden_size * config.vocab_size,
            history_window=config.history_window,
        )

    def forward_flops(self, loops: int, read_outs: int = 1) -> int:
        """The FLOPs for one token: two for each multiply-add of every executed product. Training costs 3× this."""
        lags = sum(min(self.history_window, max(loop - 1, 0)) for loop in range(loops))
        return 2 * (self.prelude + loops * self.loop + lags * self.lag + read_outs * self.read_out)


def forward_flops_per_token(model: LoopedLM, seq_len: int, loops: int | None = None) -> int:
    return Cost.of(model, seq_len).forward_flops(model.layout.loops if loops is None else loops)


def skeleton(config: ModelConfig) -> LoopedLM:
    """The model's shapes, without its memory."""
    with torch.device("meta"):
        return LoopedLM(config)
