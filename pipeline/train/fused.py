"""The compiled path: standard blocks, rearranged so that a GPU moves fewer bytes. They compute what `Block` does.

Once a micro-batch, q, k and v are joined into one matrix and gate and up into another, the preceding norm's weight is
folded in, and all are cast down. Every loop uses these copies, and their gradients are summed in fp32. The loop itself
stays in Python, so a new loop count compiles nothing.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.model import Context, LoopedLM, ModelConfig
from pipeline.model.auxiliary import call
from pipeline.model.block import ATTENTION, FEED_FORWARD, AttentionInputs, Block, Modulation, attend, for_matmul
from pipeline.model.exact import ExactProducts
from pipeline.model.state import Part, StandIn
from pipeline.model.variants import Extension

# Make Inductor recompute the fp32 gradient of q and k, which is cheaper than storing it.
_OPTIONS = {"realize_opcount_threshold": 100}


def find_obstacle(device: torch.device) -> str | None:
    """Why nothing can be compiled here, if that is so."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:  # torch raises many kinds, depending on which tool is missing
        first, *others = str(error).strip().splitlines() or [repr(error)]
        cause = next((f": {line.strip()}" for line in others if "error:" in line), "")  # the compiler's own words
        return f"torch.compile found no working compiler ({first}{cause})"
    return None


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # History has a graph for each number of lags in reach. Past the limit, torch would silently stop compiling.
    torch._dynamo.config.recompile_limit = 64
    known = import_module("torch._inductor").list_options()  # a site's torch may be newer than any that we have tested
    return torch.compile(function, dynamic=False, options={key: _OPTIONS[key] for key in _OPTIONS if key in known})


def is_fusable(config: ModelConfig) -> bool:
    """Whether all layers are alike, and differ from a `Block` without biases by no more than their norms' weights."""
    variant = config.part("variant")
    kinds = [variant.attention_of(config, layer) for layer in range(config.shape.physical_depth)]
    return (
        all(getattr(variant.block, name) is getattr(Block, name) for name in ("__init__", "forward", "qk_bias"))
        and all(extension.attach is Extension.attach for extension in config.extension_parts().values())
        and kinds.count(kinds[0]) == len(kinds)
        and not config.qkv_bias
    )


@torch.no_grad()
def find_difference(model: LoopedLM) -> str | None:
    """An error message if the blocks were edited, or had a part swapped, so that `stand_in` no longer matches them."""
    if not is_fusable(model.config):
        return None
    ids = (7919 * torch.arange(8, device=model.lm_head.weight.device)[None] + 1) % model.config.vocab_size
    agreed = []

    def compare(part: Part, x: Tensor, inputs: AttentionInputs, given: Sequence[tuple[int, Modulation]]) -> Tensor:
        opened, plain = Modulation(x.new_full((2, 1), 0.9), x.new_full((2, 1), 0.2)), x  # gates may start at zero
        for layer, _ in given:
            plain = getattr(model, part)[layer](plain, inputs=inputs, modulation=opened)
        gap = (stand_in(model)(part, x, inputs, [(layer, opened) for layer, _ in given]) - plain).abs().max()
        agreed.append(not gap > 1e-3 * plain.abs().max())
        return plain

    with suppress(AttributeError), torch.compiler.set_stance("force_eager"), ExactProducts():
        model.read_out(model.unroll(model.embed(ids, 1, Context(noise_keys=ids[:, 0], stand_in=compare))))
        if all(agreed):
            return None
    return (
        "the blocks no longer compute what their compiled form in pipeline/train/fused.py does; give the variant a "
        "subclass of Block with its own __init__ or forward, which is compiled as written, or set train.compile=false"
    )


def compiled_as_written(model: LoopedLM) -> list[nn.Module]:
    """The modules that `stand_in` does not replace."""
    blocks = [] if is_fusable(model.config) else model.blocks
    return [module for module in (*blocks, model.initial, model.history) if module is not None]


def compile_the_rest(model: LoopedLM) -> None:
    torch._dynamo.config.recompile_limit = 64
    for module in compiled_as_written(model):
        module.compile(dynamic=False)


def stand_in(model: LoopedLM) -> StandIn:
    """The fused blocks, for `Context.stand_in`. They are valid for one forward and backward pass."""
    config = model.config
    sizes = _Sizes(config.num_attention_heads, config.num_key_value_heads, config.head_dim, config.rms_norm_eps)
    joined = {part: [_join(block) for block in getattr(model, part)] for part in ("prelude", "core", "coda")}

    def run(part: Part, x: Tensor, inputs: AttentionInputs, layers: Sequence[tuple[int, Modulation]]) -> Tensor:
        # With tables as wide as a head, a rotation is x·cos + swap(x)·sin, which needs no concatenation.
        inputs = inputs._replace(
            cos=torch.cat((inputs.cos, inputs.cos), -1), sin=torch.cat((-inputs.sin, inputs.sin), -1)
        )
        block, update = compiled(_block), None
        for layer, modulation in layers:
            weights = joined[part][layer]
            if model.recomputes_blocks(part):  # recomputation must keep one tensor for each block, not two
                x = compiled(_add)(*call(block, x, None, weights, modulation, inputs, sizes, recompute=True))
            else:
                x, update = block(x, update, weights, modulation, inputs, sizes)
        return x if update is None else compiled(_add)(x, update)

    return run


class _Sizes(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    eps: float


class _Matrix(NamedTuple):
    rounded: Tensor
    sink: Tensor  # fp32, with no memory behind it: it only collects the gradients

    def times(self, x: Tensor) -> Tensor:
        return _Product.apply(x, self.rounded, self.sink) if self.sink.requires_grad else F.linear(x, self.rounded)


class _Weights(NamedTuple):
    qkv: _Matrix
    output: _Matrix
    gate_up: _Matrix
    down: _Matrix
    q_norm: Tensor | None
    k_norm: Tensor | None


def _join(block: Any) -> _Weights:
    def matrix(norm: Tensor | None, *layers: nn.Linear) -> _Matrix:
        parts = [layer.weight if norm is None else layer.weight * norm for layer in layers]
        exact = torch.cat(parts) if len(parts) > 1 else parts[0]
        return _Matrix(for_matmul(exact.detach(), exact), _Sink.apply(exact))

    attention, mlp = block.self_attn, block.mlp
    return _Weights(
        matrix(block.input_layernorm.weight, attention.q_proj, attention.k_proj, attention.v_proj),
        matrix(None, attention.o_proj),
        matrix(block.post_attention_layernorm.weight, mlp.gate_proj, mlp.up_proj),
        matrix(None, mlp.down_proj),
        *(getattr(norm, "weight", None) for norm in (attention.q_norm, attention.k_norm)),
    )


def _add(x: Tensor, update: Tensor) -> Tensor:
    return x + update


def _block(
    x: Tensor, update: Tensor | None, weights: _Weights, modulation: Modulation, inputs: AttentionInputs, sizes: _Sizes
) -> tuple[Tensor, Tensor]:
    """One block. It leaves its last update for the next block to add, in one kernel with that block's first norm."""

    def normed(x: Tensor, branch: int) -> Tensor:
        dtype = weights.qkv.rounded.dtype
        if modulation.scale is None:
            return _Normalise.apply(x, sizes.eps, dtype)
        return modulation.scaled(F.rms_norm(x, x.shape[-1:], eps=sizes.eps), branch).to(dtype)

    x = x if update is None else x + update
    qkv = weights.qkv.times(normed(x, ATTENTION)).unflatten(-1, (-1, sizes.head_dim))
    q, k, v = qkv.split((sizes.heads, sizes.kv_heads, sizes.kv_heads), 2)
    q = _NormaliseAndRotate.apply(q, weights.q_norm, inputs.cos, inputs.sin, sizes.eps)
    k = _NormaliseAndRotate.apply(k, weights.k_norm, inputs.cos, inputs.sin, sizes.eps)
    x = x + modulation.gated(weights.output.times(attend(q, k, v, inputs)), ATTENTION)
    gate, up = weights.gate_up.times(normed(x, FEED_FORWARD)).chunk(2, -1)
    return x, modulation.gated(weights.down.times(F.silu(gate) * up), FEED_FORWARD)


class _Sink(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exact: Tensor) -> Tensor:
        return exact.new_empty(()).expand(exact.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rounded: Tensor, sink: Tensor) -> Tensor:
        ctx.save_for_backward(x, rounded)
        return F.linear(x, rounded)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor]:
        x, rounded = ctx.saved_tensors
        a, b = grad.flatten(0, -2).T, x.flatten(0, -2)
        is_widened = a.is_cuda and a.dtype != torch.float32
        return grad @ rounded, None, torch.mm(a, b, out_dtype=torch.float32) if is_widened else (a @ b).float()


class _Normalise(torch.autograd.Function):
    """RMSNorm. Its backward pass reads the rounded output, which the next product keeps anyway, and not the state."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
        normed = (x * scale).to(dtype)
        ctx.save_for_backward(normed, scale)
        return normed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        normed, scale = ctx.saved_tensors
        grad, normed = grad.float(), normed.float()
        return scale * (grad - normed * (grad * normed).mean(-1, keepdim=True)), None, None


class _NormaliseAndRotate(torch.autograd.Function):
    """QK-norm, if there is a weight, and RoPE. Only inputs are ever swapped, so each pass is one kernel."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float) -> Tensor:
        x, swapped = heads.float(), _swap(heads).float()
        if weight is None:
            ctx.save_for_backward(cos, sin)
            return (x * cos + swapped * sin).to(heads.dtype)
        scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
        ctx.save_for_backward(cos, sin, heads, weight, scale)
        return (scale * (x * weight * cos + swapped * _swap(weight) * sin)).to(heads.dtype)

    @staticmethod
    def backward(ctx: Any, rotated: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin, *of_norm = ctx.saved_tensors
        grad = rotated.float() * cos - _swap(rotated).float() * sin
        if not of_norm:
            return grad.to(rotated.dtype), None, None, None, None
        heads, weight, scale = of_norm
        normed = heads.float() * scale
        along = (grad * (normed * weight)).mean(-1, keepdim=True)
        heads_grad = (scale * (grad * weight - normed * along)).to(heads.dtype)
        return heads_grad, (grad * normed).flatten(0, -2).sum(0), None, None, None


def _swap(x: Tensor) -> Tensor:
    return x.roll(x.shape[-1] // 2, -1)
