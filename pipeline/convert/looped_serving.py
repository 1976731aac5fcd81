"""Attention through transformers' interface, which is how vLLM and other engines run a model.

An engine wants one module, with one cache, for each layer. A looped model's blocks are shared, so each execution of a
block calls a weightless module of its own.
"""

import inspect
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from pipeline.model.block import MLP, Attention, Linear, Mask, Window, is_patched, whole_mask
from pipeline.model.looped_lm import LoopedLM
from pipeline.model.state import Context, Site

VLLM = "vllm"


class ExecutedAttention(nn.Module):
    is_causal = True

    def __init__(self, config: Any, layer_idx: int, window: int | None) -> None:
        super().__init__()
        self.config, self.layer_idx, self.sliding_window = config, layer_idx, window
        self.head_dim, self.scaling = config.head_dim, config.head_dim**-0.5
        self.num_key_value_groups = config.num_attention_heads // config.num_key_value_heads

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **kwargs: Any) -> Tensor:
        """From and to [batch, heads, length, head_dim]."""
        if getattr(getattr(self, "attn", None), "num_heads", q.shape[1]) != q.shape[1]:
            raise ValueError("a looped model has no tensor parallelism; use --data-parallel-size instead")
        attention = ALL_ATTENTION_FUNCTIONS[self.config._attn_implementation]
        output, _ = attention(self, q, k, v, mask, scaling=self.scaling, sliding_window=self.sliding_window, **kwargs)
        return output.view(len(q), -1, q.shape[1], v.shape[3]).transpose(1, 2)


class Kernels:
    """`Context.kernel_at` for one pass. An engine keeps one cache for each module, so each must run exactly once."""

    def __init__(self, layers: nn.ModuleList, context: Context, needs_masks: bool) -> None:
        self._layers, self._context, self._needs_masks = layers, context, needs_masks
        self._called: list[int] = []

    def at(self, site: Site) -> Mask:
        return partial(self._attend, site.depth)

    def _attend(self, depth: int, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
        if depth >= len(self._layers):
            self.check()
        self._called.append(depth)
        if window != self._layers[depth].sliding_window:
            raise ValueError("its blocks attend within other windows than `attention_of` names")
        context: Any = self._context
        mask = context.mask
        if self._needs_masks:
            reach = Window(window, context.places[:, -q.shape[2] :], context.places) if window else None
            if (mask := whole_mask(q, k, mask, reach)) is not None and mask.dtype == torch.bool:
                mask = mask.to(q.dtype).log()  # every attention function takes a mask that it can add
        return self._layers[depth](q, k, v, mask, position_ids=context.positions)

    def check(self) -> None:
        if self._called != list(range(len(self._layers))):
            raise ValueError("its blocks do not each call `attend` exactly once")


class _Opaque(nn.Module):
    """Stands for a module, and shares all its state, but shows nothing of what it is."""

    def __init__(self, module: nn.Module) -> None:
        self.__dict__ = module.__dict__
        self._hidden = (module,)  # in a tuple, or it would be its own child

    def __getattr__(self, name: str) -> Any:
        return getattr(self._hidden[0], name)

    def forward(self, *arguments: Any, **keys: Any) -> Any:
        return self._hidden[0].forward(*arguments, **keys)


def keep_from_vllm(model: LoopedLM) -> None:
    """Let vLLM replace only the standard block's projections.

    It puts its own layer in place of anything that is an nn.Linear or looks like a norm, and would drop whatever else
    that module does: a router's fp32, a cast, or a plugin's own arithmetic or hook.
    """
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            is_projection = type(parent) in (Attention, MLP) and type(child) is Linear and not is_patched(child)
            takes_one_input = len(inspect.signature(child.forward).parameters) == 1 and not [*child.children()]
            is_replaced = isinstance(child, nn.Linear) or (takes_one_input and type(child).forward != nn.Module.forward)
            if is_replaced and not is_projection and child is not model.embed_tokens:
                setattr(parent, name, _Opaque(child))


def avoid_compiling_on_a_cpu(backbone: type) -> None:
    """vLLM's CPU kernels write into their outputs, and Inductor's C++ back end may move a read of one before the write.

    With torch 2.13 that gave wrong logits for a model with injection and a loop gate.
    """
    if "vllm" in sys.modules and import_module("vllm.platforms").current_platform.is_cpu():
        import_module("vllm.compilation.decorators").ignore_torch_compile(backbone)


def refuse_quantization(blocks: Sequence[Any]) -> None:
    """The blocks cast their inputs to the type of their weights."""
    attention = blocks[0].self_attn
    if isinstance(attention, Attention):
        dtype = getattr(getattr(attention.q_proj, "weight", None), "dtype", None)
        if dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise ValueError("a looped model cannot be served quantized")
