"""Cross-entropy that never holds all the logits."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from pipeline.devices import chunk_rows
from pipeline.model.block import for_matmul

_Softmax = Callable[[Tensor, Tensor, torch.dtype], Tensor]


def cross_entropy(
    hidden: Tensor, head: Tensor, targets: Tensor, rows: int | None = None, compiled: bool = False
) -> Tensor:
    """The mean of −log softmax(hidden·headᵀ)[target], for `hidden` of shape [positions, width]."""
    softmax = _compiled_softmax() if compiled else _replace_with_gradient
    return _ChunkedCrossEntropy.apply(hidden, head, targets, rows or chunk_rows(len(head), hidden.device), softmax)


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Finds both gradients in the forward pass, while each chunk's logits are at hand, so nothing is recomputed."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, rows: int, softmax: _Softmax) -> Tensor:
        hidden_grad, head_grad = torch.empty_like(hidden), torch.zeros_like(head)
        inputs, weight = for_matmul(hidden, head), for_matmul(head, head)
        buffer = inputs.new_empty(min(rows, len(inputs)), len(head))
        losses = []
        with torch.autocast(hidden.device.type, enabled=False):
            for x, wanted, x_grad in zip(inputs.split(rows), targets.split(rows), hidden_grad.split(rows), strict=True):
                logits = torch.mm(x, weight.T, out=buffer[: len(x)])
                losses.append(softmax(logits, wanted[:, None], head.dtype))
                x_grad.copy_(logits @ weight)
                if logits.dtype == head.dtype:
                    head_grad.addmm_(logits.T, x)
                else:
                    head_grad.add_(logits.T @ x)  # chunks are summed in fp32
        ctx.save_for_backward(hidden_grad, head_grad)
        return torch.cat(losses).mean()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        hidden_grad, head_grad = ctx.saved_tensors
        scale = grad / len(hidden_grad)
        return hidden_grad.mul_(scale), head_grad.mul_(scale), None, None, None


def _replace_with_gradient(logits: Tensor, wanted: Tensor, dtype: torch.dtype) -> Tensor:
    """Overwrite `logits` with softmax − one-hot, worked out in `dtype`, and return each row's loss."""
    exact = logits.to(dtype)
    torch.log_softmax(exact, -1, out=exact)
    logprobs = exact.gather(1, wanted)
    exact.exp_().scatter_(1, wanted, logprobs.expm1())
    logits.copy_(exact)
    return -logprobs[:, 0]


@cache
def _compiled_softmax() -> _Softmax:
    """The same, in a form that fuses: bf16 logits then never pass through memory as fp32."""

    def replace_with_gradient(logits: Tensor, wanted: Tensor, dtype: torch.dtype) -> Tensor:
        logprobs = logits.to(dtype).log_softmax(-1)
        is_wanted = torch.arange(logits.shape[1], device=logits.device) == wanted
        losses = -torch.where(is_wanted, logprobs, 0).sum(-1)
        logits.copy_(logprobs.exp() - is_wanted.to(dtype))
        return losses

    return torch.compile(replace_with_gradient, dynamic=False)
