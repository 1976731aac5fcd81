"""Preparing a model for inference: its weights in the type and the form in which they are multiplied fastest."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.model import LoopedLM
from pipeline.model.block import MLP, Attention, AttentionInputs, Head, Linear, RMSNorm, attend, is_patched
from pipeline.model.experts import MixtureOfExperts
from pipeline.runtime.devices import Precision, expect_changing_shapes, forbid_tf32, resolve_precision

# Measured on an AMD EPYC: below these, oneDNN's fixed cost outweighs what it gains over torch's usual product.
_LEAST_WIDTH, _LEAST_PRODUCTS = 128, 2**21
_HAS_ONEDNN = torch.backends.mkldnn.is_available()
_STANDARD = (Attention, MLP, Linear, RMSNorm, nn.Identity)


def cast_for_decoding(model: LoopedLM, precision: Precision) -> LoopedLM:
    """Cast `model` in place, so that it computes without autocast what it did under autocast."""
    expect_changing_shapes()
    forbid_tf32()
    if resolve_precision(precision, model.lm_head.weight.device) == "bf16":
        for module in (each for block in model.blocks for each in block.modules()):
            if type(module) in (Linear, MixtureOfExperts):  # a plugin's subclass may compute something else
                for name, _ in list(module.named_parameters(recurse=False)):
                    _round(module, name)
        if model.lm_head.weight.is_cuda:  # a CPU's head multiplies in fp32, and would widen it again for every token
            _round(model.lm_head, "weight")
    return join_projections(model, precision)


def _round(module: nn.Module, name: str) -> None:
    """A new parameter, so that an embedding tied to the head is not rounded with it."""
    setattr(module, name, nn.Parameter(module.get_parameter(name).detach().bfloat16()))


@torch.no_grad()
def join_projections(model: LoopedLM, precision: Precision) -> LoopedLM:
    """In place, let the standard attention and MLP do the same in fewer and larger operations. It then cannot train.

    A plugin may reach into those modules at any time, so a model with one stays as it is.
    """
    if model.config.plugins:
        return model
    dtype = torch.bfloat16 if resolve_precision(precision, model.lm_head.weight.device) == "bf16" else torch.float32
    for block in model.blocks:
        for name, module in list(block.named_children()):
            parts = list(module.modules())
            is_standard = all(type(each) in _STANDARD and not is_patched(each) for each in parts)
            if is_standard and isinstance(module, Attention | MLP):
                setattr(
                    block,
                    name,
                    _JoinedMLP(module, dtype) if isinstance(module, MLP) else _JoinedAttention(module, dtype),
                )
    if dtype == torch.float32 and type(model.lm_head) is Head:
        model.lm_head = _PlainHead(model.lm_head.weight)  # type: ignore[assignment]
    return model


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """On a CPU, torch's usual product of a few rows uses one core, and oneDNN's uses all."""
    rows, width = weight.shape
    is_large = width >= _LEAST_WIDTH and rows * max(x.numel(), 4 * width) >= _LEAST_PRODUCTS
    if is_large and _HAS_ONEDNN and weight.is_cpu and x.dtype == weight.dtype == torch.float32:
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x if x.dtype == weight.dtype else x.to(weight.dtype), weight, bias)


class _PlainHead(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, x: Tensor) -> Tensor:
        return _product(x, self.weight)


class _JoinedAttention(nn.Module):
    """One product gives q, k and v. Each rotated pair of channels lies side by side, as a complex number.

    Queries and keys are reordered alike, so their products stay the same.
    """

    def __init__(self, plain: Attention, dtype: torch.dtype) -> None:
        super().__init__()
        self._size = plain.head_dim
        self._heads = [each.out_features // self._size for each in (plain.q_proj, plain.k_proj, plain.v_proj)]
        self._weight, self._out = self._join(plain, "weight").to(dtype), plain.o_proj.weight.detach().to(dtype)
        self._bias = None if plain.q_proj.bias is None else self._join(plain, "bias").to(dtype)
        self._eps, self._scales = 0.0, None
        if isinstance(plain.q_norm, RMSNorm):
            norms = zip((plain.q_norm, plain.k_norm), self._heads, strict=False)
            self._eps = plain.q_norm.eps
            self._scales = torch.cat([self._paired(norm.weight).expand(heads, -1) for norm, heads in norms])  # type: ignore[arg-type]

    def _paired(self, rows: Tensor) -> Tensor:
        return rows.unflatten(0, (-1, 2, self._size // 2)).transpose(1, 2).flatten(0, 2)

    def _join(self, plain: Attention, name: str) -> Tensor:
        q, k, v = (getattr(each, name) for each in (plain.q_proj, plain.k_proj, plain.v_proj))
        return torch.cat([self._paired(q), self._paired(k), torch.zeros_like(k) if v is None else v])

    def forward(self, x: Tensor, inputs: AttentionInputs) -> Tensor:
        queries, keys, values = self._heads
        heads = _product(x, self._weight, self._bias).view(*x.shape[:2], -1, self._size)
        both, v = heads.split_with_sizes((queries + keys, values), 2)
        both = both.float()
        if self._scales is not None:
            both = F.rms_norm(both, (self._size,), None, self._eps).mul_(self._scales)
        both.view(torch.complex64).mul_(torch.complex(inputs.cos, inputs.sin))
        q, k = both.to(v.dtype).split_with_sizes((queries, keys), 2)
        return _product(attend(q, k, v, inputs), self._out)


class _JoinedMLP(nn.Module):
    def __init__(self, plain: MLP, dtype: torch.dtype) -> None:
        super().__init__()
        self._in = torch.cat([plain.gate_proj.weight, plain.up_proj.weight]).to(dtype)
        self._out = plain.down_proj.weight.detach().to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = _product(x, self._in).chunk(2, -1)
        return _product(F.silu(gate).mul_(up), self._out)
