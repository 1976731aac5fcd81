"""Cross-entropy that never holds all the logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pipeline.devices import chunk_rows
from pipeline.model.block import for_matmul
from pipeline.train.fused import compiled as compile_once


def cross_entropy(
    hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor, rows: int | None = None, compiled: bool = False
) -> tuple[Tensor, Tensor]:
    """Σ weight · −log softmax(hidden·headᵀ)[target] for `hidden` of [positions, width], and each position's loss.

    Only the sum has gradients, and `weights` get theirs too.
    """
    softmax = compile_once(_fusable_softmax) if compiled else _softmax_in_place
    return _ChunkedCrossEntropy.apply(
        hidden, head, targets, weights, rows or chunk_rows(len(head), hidden.device), softmax
    )


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Finds both gradients in the forward pass, while each chunk's logits are at hand, so nothing is recomputed."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        weights: Tensor,
        rows: int,
        softmax: Callable[..., Tensor],
    ) -> tuple[Tensor, Tensor]:
        inputs, rounded = for_matmul(hidden, head), for_matmul(head, head)
        hidden_grad, head_grad = torch.empty_like(inputs), torch.zeros_like(head)
        buffer = inputs.new_empty(min(rows, len(inputs)), len(head))
        pieces = []
        with torch.autocast(hidden.device.type, enabled=False):
            chunks = (
                tensor.split(rows) for tensor in (inputs, targets[:, None], weights.detach()[:, None], hidden_grad)
            )
            for x, wanted, weight, x_grad in zip(*chunks, strict=True):
                logits = torch.mm(x, rounded.T, out=buffer[: len(x)])
                chosen = logits.gather(1, wanted)
                pieces.append(softmax(logits, wanted, weight) - chosen)
                torch.mm(logits, rounded, out=x_grad)
                _add_product(head_grad, logits.T, x)
        losses = torch.cat(pieces)[:, 0]
        ctx.save_for_backward(hidden_grad, head_grad, losses)
        ctx.mark_non_differentiable(losses)
        return (weights * losses).sum(), losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, head_grad, losses = ctx.saved_tensors
        return hidden_grad.to(head_grad.dtype).mul_(grad), head_grad.mul_(grad), None, losses * grad, None, None


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Chunks are summed in fp32. cuBLAS can do that as it multiplies."""
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    elif a.is_cuda:
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        total.add_(a @ b)


def _softmax_in_place(logits: Tensor, wanted: Tensor, weight: Tensor) -> Tensor:
    """Overwrite `logits` with weight · (softmax − one-hot), worked out in fp32, and return each row's log-sum-exp."""
    exact = logits.to(weight.dtype)
    largest = exact.amax(-1, keepdim=True)
    total = exact.sub_(largest).exp_().sum(-1, keepdim=True)
    logits.copy_(exact.mul_(weight / total).scatter_add_(1, wanted, -weight))
    return largest + total.log()


def _fusable_softmax(logits: Tensor, wanted: Tensor, weight: Tensor) -> Tensor:
    """The same, in a form that compiles to one kernel, which reads the logits twice and overwrites them."""
    exact = logits.to(weight.dtype)
    largest = exact.amax(-1, keepdim=True)
    log_total = largest + (exact - largest).exp().sum(-1, keepdim=True).log()
    is_wanted = torch.arange(logits.shape[1], device=logits.device) == wanted
    logits.copy_(weight * ((exact - log_total).exp() - is_wanted.to(weight.dtype)))
    return log_total
