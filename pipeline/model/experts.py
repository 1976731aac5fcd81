"""A mixture of experts in place of a block's MLP, as in transformers' Qwen3-MoE, with its balance loss."""

import math
import zlib
from typing import Any, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .auxiliary import add_loss, log_value
from .block import Linear, at_least_fp32, draw_normal, for_matmul
from .config import ModelConfig
from .errors import ModelError, check_choice, check_known, with_defaults
from .registry import EXTENSIONS
from .state import Part
from .variants import Extension

_DEFAULTS: dict[str, Any] = {
    "count": 8,
    "active": 2,
    "width": None,  # by default, the active ones together are as wide as the dense MLP
    "parts": ["core"],
    "dense_layers": [],  # physical layers of those parts that keep their MLP
    "norm_topk_prob": True,
    "balance_weight": 0.001,
}
_MOST, _WIDEST = 2**12, 2**19
_ALIGNMENT = 8  # grouped products need rows of a multiple of 16 bytes


@EXTENSIONS.add("experts")
class Experts(Extension):
    @classmethod
    def settle(cls, key: str, value: Any) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise ModelError(f"{key}: takes keys of its own, such as {{count: 8, active: 2}}, not {value!r}")
        check_known(key, value, _DEFAULTS)
        # One renormalised weight is always 1, and would give the router no gradient.
        settings = with_defaults(key, value, _DEFAULTS | {"norm_topk_prob": value.get("active") != 1})
        if not 1 <= settings["active"] <= settings["count"] <= _MOST:
            raise ModelError(f"{key}.active: must be from 1 to {key}.count, which must be at most {_MOST:,}")
        if (width := settings["width"]) is not None and not (type(width) is int and 1 <= width <= _WIDEST):
            raise ModelError(f"{key}.width: must be a whole number from 1 to {_WIDEST:,}, not {width!r}")
        if settings["balance_weight"] < 0:
            raise ModelError(f"{key}.balance_weight: must be 0 or more")
        for part in settings["parts"]:
            check_choice(f"{key}.parts", part, get_args(Part))
        return settings | {"parts": [part for part in get_args(Part) if part in settings["parts"]]}

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        if any(
            layer not in range(config.shape.physical_depth) for layer in config.extensions["experts"]["dense_layers"]
        ):
            raise ModelError(f"model.experts.dense_layers: takes layers from 0 to {config.shape.physical_depth - 1}")
        if not sparse_layers(config):
            raise ModelError(f"model.experts.parts: no layer of {config.layout} would have experts")

    def attach(self, model: Any) -> None:
        for layer in sparse_layers(model.config):
            model.blocks[layer].mlp = MixtureOfExperts(model.config)


def sparse_layers(config: ModelConfig) -> list[int]:
    """The physical layers that have experts."""
    settings = config.extensions["experts"]
    parts = [part for part in get_args(Part) for _ in range(getattr(config.shape, part))]
    return [at for at, part in enumerate(parts) if part in settings["parts"] and at not in settings["dense_layers"]]


def expert_width(config: ModelConfig) -> int:
    settings = config.extensions["experts"]
    return settings["width"] or math.ceil(config.intermediate_size / settings["active"])


class Router(Linear):
    """It computes in fp32, since rounding would change which experts are picked."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return F.linear(at_least_fp32(x), at_least_fp32(self.weight))


class MixtureOfExperts(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        settings, width, inner = config.extensions["experts"], config.hidden_size, expert_width(config)
        self.count, self.active = settings["count"], settings["active"]
        self.renormalises, self.balance_weight = settings["norm_topk_prob"], settings["balance_weight"]

        def stack(outputs: int, inputs: int) -> nn.Parameter:
            return nn.Parameter(draw_normal(torch.empty(self.count, outputs, inputs), config.initializer_range))

        self.gate = Router(width, self.count, config.initializer_range)
        self.gate_proj, self.up_proj, self.down_proj = stack(inner, width), stack(inner, width), stack(width, inner)

    def hidden_matrices(self) -> list[nn.Parameter]:
        return [self.gate_proj, self.up_proj, self.down_proj]

    def forward(self, x: Tensor) -> Tensor:
        probabilities = self.gate(x).softmax(-1)
        weights, picks = probabilities.topk(self.active)
        weights = weights / weights.sum(-1, keepdim=True) if self.renormalises else weights
        if self.training:
            is_picked = torch.zeros_like(probabilities).scatter(-1, picks, 1)
            add_loss("balance_loss", torch.stack((is_picked, probabilities), -2), self.balance_weight, _imbalance)
            log_value("expert_load", is_picked / self.active)

        # Sort the picks by expert, so that each expert's tokens lie together. No shape depends on the routing.
        experts, order = picks.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(self.count, device=x.device), right=True, out_int32=True)
        back = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
        tokens = _Spread.apply(for_matmul(x, self.gate_proj).flatten(0, -2), order, back, self.active)
        inner = F.silu(grouped(tokens, self.gate_proj, ends)) * grouped(tokens, self.up_proj, ends)
        outputs = _Spread.apply(grouped(inner, self.down_proj, ends), back, order, 1)
        return (outputs.view(*picks.shape, -1) * weights[..., None]).sum(-2)


def _imbalance(means: Tensor) -> Tensor:
    """E·Σ f·P, from each sequence's picks per token f and mean probabilities P, over all layers and loops."""
    return means.shape[-1] * (means[:, 0] * means[:, 1]).sum(-1)


class _Spread(torch.autograd.Function):
    """`copies` of each row, in `order`. Its backward pass gathers too, where indexing's would add atomically."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, back: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(back)
        ctx.copies = copies
        return rows.index_select(0, order // copies)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        rows = grad.index_select(0, *ctx.saved_tensors)
        return rows if ctx.copies == 1 else rows.unflatten(0, (-1, ctx.copies)).sum(1), None, None, None


def grouped(x: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    """Each group of rows times its own matrix of `stack`, [groups, outputs, inputs]. A group may be empty."""
    outputs, inputs = stack.shape[1:]
    stack = stack.to(x.dtype)
    if outputs % _ALIGNMENT or inputs % _ALIGNMENT:
        x, stack = (
            F.pad(x, (0, -inputs % _ALIGNMENT)),
            F.pad(stack, (0, -inputs % _ALIGNMENT, 0, -outputs % _ALIGNMENT)),
        )
    return _GroupedProduct.apply(x, stack, ends)[:, :outputs]


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(x, stack, ends)
        return _product(x, stack.mT, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (x, stack, ends), grad = ctx.saved_tensors, grad.contiguous()
        return _product(grad, stack, ends), _product(grad.T, x, ends) if ctx.needs_input_grad[1] else None, None


# torch runs grouped products in fp32, but works out their shapes only for bf16, which compiling needs.
# An export carries a copy of this file, and both may be loaded at once, so each registers its own name.
@torch.library.custom_op(f"looped::of_{zlib.crc32(__name__.encode()):x}_grouped_mm", mutates_args=())
def _product(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return F.grouped_mm(a, b, offs=ends)


@_product.register_fake
def _(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return a.new_empty(*(ends.shape if b.ndim == 2 else ()), len(a), b.shape[-1])
