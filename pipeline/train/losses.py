"""Losses over the vocabulary, computed in chunks of positions, so that no model's logits are ever held whole."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.model.block import for_matmul
from pipeline.runtime.devices import chunk_rows
from pipeline.train import fused

# Takes a chunk's logits, its rows and their weights. Overwrites the logits with their gradient, and returns each row's
# loss and any further values, as [rows, values].
ChunkLoss = Callable[[Tensor, slice, Tensor], Tensor]


def cross_entropy(
    hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor, rows: int | None = None, compiled: bool = False
) -> tuple[Tensor, Tensor]:
    """Σ weight · −log softmax(hidden·headᵀ)[target] for `hidden` of [positions, width], and each position's loss.

    Only the sum has gradients, and `weights` get theirs too.
    """
    softmax = fused.compiled(_fusable_softmax) if compiled else _softmax_in_place

    def of_chunk(logits: Tensor, chunk: slice, weight: Tensor) -> Tensor:
        chosen = logits.gather(1, targets[chunk, None])
        return softmax(logits, targets[chunk, None], weight) - chosen

    total, values = _ChunkedLoss.apply(hidden, head, weights, rows or chunk_rows(len(head), hidden.device), of_chunk)
    return total, values[:, 0]


def distillation(
    student: tuple[Tensor, Tensor],
    teacher: tuple[Tensor, Tensor],
    targets: Tensor,
    weights: Tensor,
    share: float,
    temperature: float,
    compiled: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Σ weight · (share·T²·KL(teacher ‖ student) + (1 − share)·cross-entropy), and each position's two plain terms.

    Each model is its read-outs, [positions, width], and its head. The teacher's head may have other padding.
    """
    hidden, head = student
    their_hidden, their_head = (for_matmul(each, head) for each in (teacher[0], teacher[1][: len(head)]))
    distil = fused.compiled(_distil) if compiled else _distil

    def of_chunk(logits: Tensor, chunk: slice, weight: Tensor) -> Tensor:
        return distil(logits, their_hidden[chunk] @ their_head.T, targets[chunk, None], weight, share, temperature)

    # A quarter of the rows, as each has the logits of two models and their probabilities.
    total, values = _ChunkedLoss.apply(hidden, head, weights, chunk_rows(len(head), hidden.device) // 4, of_chunk)
    return total, values[:, 1], values[:, 2]


class _ChunkedLoss(torch.autograd.Function):
    """Finds the gradients in the forward pass, while each chunk's logits are at hand, so nothing is recomputed."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, weights: Tensor, rows: int, of_chunk: ChunkLoss
    ) -> tuple[Tensor, Tensor]:
        inputs, rounded = for_matmul(hidden, head), for_matmul(head, head)
        hidden_grad = torch.empty_like(inputs) if ctx.needs_input_grad[0] else None
        head_grad = torch.zeros_like(head) if ctx.needs_input_grad[1] else None
        buffer = inputs.new_empty(min(rows, len(inputs)), len(head))
        pieces = []
        with torch.autocast(hidden.device.type, enabled=False):
            for chunk in (slice(start, start + rows) for start in range(0, len(inputs), rows)):
                x = inputs[chunk]
                logits = torch.mm(x, rounded.T, out=buffer[: len(x)])
                pieces.append(of_chunk(logits, chunk, weights.detach()[chunk, None]))
                if hidden_grad is not None:
                    torch.mm(logits, rounded, out=hidden_grad[chunk])
                if head_grad is not None:
                    _add_product(head_grad, logits.T, x)
        values, ctx.dtype = torch.cat(pieces), head.dtype
        ctx.save_for_backward(hidden_grad, head_grad, values)
        ctx.mark_non_differentiable(values)
        return (weights * values[:, 0]).sum(), values

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        *found, values = ctx.saved_tensors
        scaled = (None if each is None else each.to(ctx.dtype).mul_(grad) for each in found)
        return *scaled, values[:, 0] * grad, None, None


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
    """`_softmax_in_place` in a form that compiles to one kernel, which reads the logits twice and overwrites them."""
    exact = logits.to(weight.dtype)
    largest = exact.amax(-1, keepdim=True)
    log_total = largest + (exact - largest).exp().sum(-1, keepdim=True).log()
    is_wanted = torch.arange(logits.shape[1], device=logits.device) == wanted
    logits.copy_(weight * ((exact - log_total).exp() - is_wanted.to(weight.dtype)))
    return log_total


def _distil(logits: Tensor, theirs: Tensor, wanted: Tensor, weight: Tensor, share: float, temperature: float) -> Tensor:
    """Overwrite `logits` with the gradient, and return each row's mixed loss, cross-entropy and KL divergence."""
    plain = logits.log_softmax(-1, dtype=weight.dtype)
    softened = plain if temperature == 1 else (plain / temperature).log_softmax(-1)
    teacher = (theirs.to(weight.dtype) / temperature).log_softmax(-1)
    p = teacher.exp()
    divergence = (p * (teacher - softened[:, : p.shape[1]])).sum(-1, keepdim=True)
    gradient = share * temperature * (softened.exp() - F.pad(p, (0, logits.shape[1] - p.shape[1])))
    if share < 1:
        is_wanted = torch.arange(logits.shape[1], device=logits.device) == wanted
        gradient += (1 - share) * (plain.exp() - is_wanted.to(weight.dtype))
    logits.copy_(weight * gradient)
    loss = -plain.gather(1, wanted)
    return torch.cat((share * temperature**2 * divergence + (1 - share) * loss, loss, divergence), 1)
