"""One transformer layer, under transformers' names. The residual stream is fp32 whatever the branches compute in."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import ModelConfig
from .rope import Scaling, rotate


def at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def for_matmul(x: Tensor, weight: Tensor) -> Tensor:
    """Cast `x` once for all the products that read it, where autocast would cast and keep it once for each."""
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype)


def draw_normal(weights: Tensor, std: float) -> Tensor:
    """Fill `weights` from N(0, std²). Not on the meta device, where that is slow and imports torch's compiler."""
    return weights if weights.is_meta else nn.init.normal_(weights, std=std)


def is_patched(module: nn.Module) -> bool:
    """Whether a hook, or a `forward` of its own, makes `module` compute something else than its class does."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


class Linear(nn.Linear):
    """Starts at N(0, std²) with a zero bias, and takes input of any float type."""

    def __init__(self, inputs: int, outputs: int, std: float, bias: bool = False) -> None:
        self.std = std
        super().__init__(inputs, outputs, bias=bias)

    def reset_parameters(self) -> None:
        draw_normal(self.weight, self.std)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(for_matmul(x, self.weight), self.weight, self.bias)


class Head(Linear):
    """The output layer. Its logits are at least fp32: bf16 values near 17 are 0.125 apart, so top choices would tie."""

    def __init__(self, config: ModelConfig) -> None:
        with torch.device("meta") if config.tie_word_embeddings else nullcontext():  # the embedding takes its place
            super().__init__(config.hidden_size, config.vocab_size, config.initializer_range)

    def scales(self) -> Tensor | None:
        """A factor for each token's logit. It is all that a subclass may change, as training never calls `forward`."""
        return None

    def forward(self, x: Tensor) -> Tensor:
        logits = exact_logits(x, self.weight)
        return logits if (scales := self.scales()) is None else logits * scales


def exact_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    narrow = for_matmul(hidden, weight)
    with torch.autocast(hidden.device.type, enabled=False):
        if narrow.is_cuda and narrow.element_size() < 4:
            return _WideProduct.apply(narrow.reshape(-1, weight.shape[1]), weight.to(narrow.dtype)).view(
                *hidden.shape[:-1], len(weight)
            )
        weight = at_least_fp32(weight)
        return F.linear(hidden.to(weight.dtype), weight)


class _WideProduct(torch.autograd.Function):
    """x·Wᵀ from bf16 inputs to an fp32 output. Only a GPU has this product, and torch gives it no gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch.mm(x, weight.T, out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad = grad.to(x.dtype)
        return grad @ weight, grad.T @ x if ctx.needs_input_grad[1] else None


class RMSNorm(nn.Module):
    """Computes and returns at least fp32."""

    def __init__(self, width: int, eps: float, weighted: bool = True) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width)) if weighted else None

    def forward(self, x: Tensor) -> Tensor:
        x = at_least_fp32(x)
        return F.rms_norm(x, x.shape[-1:], None if self.weight is None else self.weight.to(x.dtype), self.eps)


# bool [batch, 1, length, keys], True where a token may attend; floats to add to the scores; or a kernel for q, k, v
# and a window's size, with the mask built in.
Mask = Tensor | Callable[[Tensor, Tensor, Tensor, int | None], Tensor]


class LayerAttention(NamedTuple):
    """What one layer's attention sees."""

    window: int | None  # the tokens in reach, with the token itself
    rope_theta: float
    rope_scaling: Scaling = None


class Window(NamedTuple):
    size: int
    queries: Tensor  # each new token's place, [batch or 1, length]
    keys: Tensor | None  # each key's place; None if that is its column

    def mask(self, seen: int) -> Tensor:
        keys = torch.arange(seen, device=self.queries.device)[None] if self.keys is None else self.keys
        return (keys[:, None] > self.queries[..., None] - self.size)[:, None]


class AttentionInputs(NamedTuple):
    cos: Tensor
    sin: Tensor
    mask: Mask | None
    # Takes the new keys and values, and returns them with all the earlier ones.
    remember: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None
    loop: int = 0  # loops completed so far. A block that reads it is compiled once for each value
    window: Window | None = None
    carry: Any = None  # the variant's, as the loop began


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, qk_bias: bool) -> None:
        super().__init__()
        width, std, self.head_dim = config.hidden_size, config.initializer_range, config.head_dim
        queries, keys = config.num_attention_heads * self.head_dim, config.num_key_value_heads * self.head_dim
        self.q_proj = Linear(width, queries, std, qk_bias or config.qkv_bias)
        self.k_proj = Linear(width, keys, std, qk_bias or config.qkv_bias)
        self.v_proj = Linear(width, keys, std, config.qkv_bias)
        self.o_proj = Linear(queries, width, std)
        self.q_norm = RMSNorm(self.head_dim, config.rms_norm_eps) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(self.head_dim, config.rms_norm_eps) if config.qk_norm else nn.Identity()

    def forward(self, x: Tensor, inputs: AttentionInputs) -> Tensor:
        x = for_matmul(x, self.q_proj.weight)
        q, k, v = (project(x).unflatten(-1, (-1, self.head_dim)) for project in (self.q_proj, self.k_proj, self.v_proj))
        q = rotate(self.q_norm(q), inputs.cos, inputs.sin).to(v.dtype)
        k = rotate(self.k_norm(k), inputs.cos, inputs.sin).to(v.dtype)
        return self.o_proj(attend(q, k, v, inputs))


def attend(q: Tensor, k: Tensor, v: Tensor, inputs: AttentionInputs) -> Tensor:
    """From [batch, length, heads, head_dim] to [batch, length, heads × head_dim]."""
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if inputs.remember is not None:
        k, v = inputs.remember(k, v)
    return attend_with(q, k, v, inputs.mask, inputs.window).transpose(1, 2).flatten(2)


def attend_with(q: Tensor, k: Tensor, v: Tensor, mask: Mask | None, window: Window | None = None) -> Tensor:
    """On [batch, heads, length, head_dim]. Without a mask, attention is causal."""
    if callable(mask):
        return mask(q, k, v, None if window is None else window.size)
    new, mask = q.shape[2], whole_mask(q, k, mask, window)
    if q.is_cuda and (mask is not None or q.dtype == torch.float32):
        # Flash attention takes no mask and no fp32, and grouped heads would rule out the memory-efficient kernel too.
        k, v = (heads.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for heads in (k, v))
    causal = True if mask is None and new > 1 else False  # noqa: SIM210 (compiled, the comparison is not a bool)
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=causal, enable_gqa=True)


def whole_mask(q: Tensor, k: Tensor, mask: Tensor | None, window: Window | None) -> Tensor | None:
    """`mask` with the window in it. None if plain causal attention does the same."""
    new, seen = q.shape[2], k.shape[2]
    window = window if window is not None and window.size < seen else None
    if mask is None and (window is not None or 1 < new < seen):
        # is_causal would align the new tokens with the first keys, not the last.
        mask = torch.ones(new, seen, dtype=torch.bool, device=q.device).tril(seen - new)
    if mask is None or window is None:
        return mask
    return mask & window.mask(seen) if mask.dtype == torch.bool else mask.where(window.mask(seen), -torch.inf)


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, inner, std = config.hidden_size, config.intermediate_size, config.initializer_range
        self.gate_proj = Linear(width, inner, std)
        self.up_proj = Linear(width, inner, std)
        self.down_proj = Linear(inner, width, std)

    def forward(self, x: Tensor) -> Tensor:
        x = for_matmul(x, self.gate_proj.weight)
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


ATTENTION, FEED_FORWARD = 0, 1


class Modulation(NamedTuple):
    """g and σ in u + g ⊙ Branch((1 + σ) ⊙ N(u)). Each is [2, 1] or [2, width], attention first; None is no effect."""

    gate: Tensor | None = None
    scale: Tensor | None = None

    def scaled(self, normed: Tensor, branch: int) -> Tensor:
        return normed if self.scale is None else normed * (1 + self.scale[branch])

    def gated(self, update: Tensor, branch: int) -> Tensor:
        return update if self.gate is None else update * self.gate[branch]


class Block(nn.Module):
    """Llama's and Qwen3's pre-norm layer."""

    weighted_norms = True
    qk_bias = False

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.self_attn = Attention(config, self.qk_bias)
        self.mlp = MLP(config)
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps, self.weighted_norms)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps, self.weighted_norms)

    def forward(self, x: Tensor, inputs: AttentionInputs, modulation: Modulation) -> Tensor:
        update = self.self_attn(modulation.scaled(self.input_layernorm(x), ATTENTION), inputs)
        x = x + modulation.gated(update, ATTENTION)
        update = self.mlp(modulation.scaled(self.post_attention_layernorm(x), FEED_FORWARD))
        return x + modulation.gated(update, FEED_FORWARD)


def hidden_matrices(*blocks: nn.Module) -> list[nn.Parameter]:
    """The blocks' 2-d parameters, and any stacks of matrices that a module names in its own `hidden_matrices`."""
    modules: list[Any] = [module for block in blocks for module in block.modules()]
    stacks = [each for module in modules if hasattr(module, "hidden_matrices") for each in module.hidden_matrices()]
    plain = [parameter for block in blocks for parameter in block.parameters() if parameter.ndim == 2]
    return list(dict.fromkeys([*plain, *stacks]))
