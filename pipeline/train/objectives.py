"""What one micro-batch minimises: the objectives, and the cross-entropy that they share."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from data_prep import IGNORE
from looped_common.errors import UserError
from pipeline.inference.batches import MicroBatch
from pipeline.model import Context, LoopedLM, LoopState, ModelConfig
from pipeline.model.auxiliary import collect, summarize
from pipeline.model.block import for_matmul
from pipeline.model.errors import with_defaults
from pipeline.model.registry import Registry
from pipeline.model.variants import exit_distribution
from pipeline.runtime.devices import chunk_rows
from pipeline.train import fused
from pipeline.train.draws import Paths
from pipeline.train.settings import TrainSettings

Losses = dict[str, Tensor]
_STEP_KEYS = ("step", "lr", "grad_norm", "loops", "skipped", "tokens", "seconds", "tokens_per_second", "mfu", "time")


@dataclass(frozen=True)
class Batch:
    """One micro-batch, and the model to run on it. Its means are right however targets fall among the ranks."""

    model: LoopedLM
    inputs: Tensor  # [batch, length]
    labels: Tensor  # what each position must predict, or −100
    paths: Paths
    context: Context
    train: TrainSettings
    targets: Tensor  # target tokens in the step's average micro-batch, over all ranks

    def states(self, path: Sequence[int] | None = None) -> Iterator[LoopState]:
        """The state after each of this step's loops."""
        state = self.model.embed(self.inputs, path or self.paths.loops, self.context)
        for left in range(len(state.path), 0, -1):
            with torch.set_grad_enabled(left <= (self.train.backprop_loops or left)):
                state = self.model.step(state)
            yield state

    def last_state(self, path: Sequence[int] | None = None) -> LoopState:
        return deque(self.states(path), maxlen=1)[0]

    def mean(self, values: Tensor) -> Tensor:
        """The mean of [..., batch, length] over the step's target tokens."""
        return (values * (self.labels != IGNORE)).sum((-2, -1)) / self.targets

    def cross_entropy(self, read_outs: Tensor, weights: Tensor | float = 1.0) -> tuple[Tensor, Tensor]:
        """The mean loss of [..., batch, length, width], times `weights`, and summed over the leading axes.

        Also returns each token's plain loss, without gradients. Stack several read-outs in one call, since each keeps
        a gradient as large as the head.
        """
        shape = read_outs.shape[:-1]
        weights = (weights * (self.labels != IGNORE) / self.targets).expand(shape).flatten()
        targets = self.labels.clamp(min=0).expand(shape).flatten()
        head, compiled = self.model.head_matrix(), bool(self.train.compile)
        total, losses = cross_entropy(read_outs.flatten(0, -2), head, targets, weights, compiled=compiled)
        return total, losses.view(shape)


class Objective:
    declared_options: ClassVar[dict[str, Any]] = {}  # as a scheme's

    def __init__(self, train: TrainSettings, model: ModelConfig) -> None:
        """Raise a ValueError here for settings that the objective cannot honour."""
        self.train, self.options = train, with_defaults("model.options", model.options, self.declared_options)

    def __call__(self, batch: Batch) -> Losses:
        """Return `loss`, the last loop's cross-entropy; any `objective` to minimise instead; and more values to log."""
        raise NotImplementedError

    def read_outs(self, loops: int) -> int:
        """How many loops go through the coda and the head, for counting FLOPs and memory."""
        return 1


def measure(model: LoopedLM, objective: Objective, batch: MicroBatch, paths: Paths, targets: Tensor) -> Losses:
    """One micro-batch's forward pass."""
    is_compiled = bool(objective.train.compile)
    context = batch.context(is_compiled and batch.inputs.is_cuda, [kind.window for kind in model.attention_kinds])
    if is_compiled and fused.is_fusable(model.config):
        context = replace(context, stand_in=fused.stand_in(model))
    given = Batch(model, batch.inputs, batch.labels, paths, context, objective.train, targets)
    losses, notes = collect(batch.is_padding, objective, given)
    if not (
        isinstance(losses, dict) and "loss" in losses and all(getattr(each, "ndim", 1) == 0 for each in losses.values())
    ):
        raise UserError(f"train.objective: {objective.train.objective} must return a dict of 0-d tensors, with 'loss'")
    auxiliary, logged = summarize(notes)
    if taken := logged.keys() & {*losses, "objective", *_STEP_KEYS}:
        raise UserError(f"the model reports a value as '{min(taken)}', which training logs itself; choose another name")
    return (
        losses
        | logged
        | ({} if auxiliary is None else {"objective": losses.get("objective", losses["loss"]) + auxiliary})
    )


OBJECTIVES = Registry("train.objective", Objective)


@OBJECTIVES.add("final")
class Final(Objective):
    """The last loop's loss and, where the step has a short path, LoopFormer's two further terms."""

    def __call__(self, batch: Batch) -> Losses:
        hidden = batch.model.read_out(batch.last_state())
        loss, _ = batch.cross_entropy(hidden)
        if not batch.paths.shortcut:
            return {"loss": loss}
        short = batch.model.read_out(batch.last_state(batch.paths.shortcut))
        total = loss + self.train.shortcut_weight * batch.cross_entropy(short)[0]
        return {"loss": loss, "objective": total + self.train.consistency_weight * F.mse_loss(short, hidden.detach())}


@OBJECTIVES.add("every_loop")
class EveryLoop(Objective):
    """A weighted mean of each loop's loss."""

    def __init__(self, train: TrainSettings, model: ModelConfig) -> None:
        super().__init__(train, model)
        if model.part("variant").trains_short_path:
            raise UserError(f"train.objective: model.variant {model.variant} has its own short path; use final")
        if isinstance(weights := train.loop_weights, list):
            if train.loop_sampling != "fixed" or train.loop_ramp:
                raise UserError("train.loop_weights: the loop count varies, so choose uniform or linear")
            if len(weights) != model.shape.loops or not any(weights):
                raise UserError(f"train.loop_weights: give {model.shape.loops}, one for each loop, and not all 0")

    def __call__(self, batch: Batch) -> Losses:
        read_outs = torch.stack([batch.model.read_out(state) for state in batch.states()])
        weights, extra = self.weigh(batch, read_outs)
        total, losses = batch.cross_entropy(read_outs, weights)
        by_loop = batch.mean(losses)
        logged = {f"loop_loss/{loop}": loss for loop, loss in enumerate(by_loop, 1)}
        return {"loss": by_loop[-1], "objective": total + extra.pop("objective", 0), **extra, **logged}

    def weigh(self, batch: Batch, read_outs: Tensor) -> tuple[Tensor, Losses]:
        """Each loop's weights, and more values to log. An `objective` among those values is added to the loss."""
        named = {"uniform": [1.0] * len(read_outs), "linear": [loop + 1.0 for loop in range(len(read_outs))]}
        given = self.train.loop_weights
        weights = torch.tensor(given if isinstance(given, list) else named[given], device="cpu")
        return (weights / weights.sum()).to(read_outs.device, non_blocking=True)[:, None, None], {}

    def read_outs(self, loops: int) -> int:
        return loops


@OBJECTIVES.add("exit_gate")
class ExitGate(EveryLoop):
    """Ouro's objective: the loss expected over each token's exit, less `entropy_weight` times the exit's entropy."""

    def __init__(self, train: TrainSettings, model: ModelConfig) -> None:
        super().__init__(train, model)
        if not model.has_exit_gate:
            raise UserError(f"train.objective: model.variant {model.variant} has no exit gate; ouro has one")

    def weigh(self, batch: Batch, read_outs: Tensor) -> tuple[Tensor, Losses]:
        log_p = exit_distribution(batch.model.variant.exit_logit(read_outs))  # type: ignore[arg-type]
        p = log_p.exp()
        entropy = batch.mean(-(p * log_p).sum(0))
        depth = (batch.mean(p) * torch.arange(1, len(p) + 1, device=p.device)).sum()
        return p, {"objective": -self.train.entropy_weight * entropy, "exit_entropy": entropy, "exit_loop": depth}


def cross_entropy(
    hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor, rows: int | None = None, compiled: bool = False
) -> tuple[Tensor, Tensor]:
    """Σ weight · −log softmax(hidden·headᵀ)[target] for `hidden` of [positions, width], and each position's loss.

    Only the sum has gradients, and `weights` get theirs too. The logits are computed in chunks.
    """
    softmax = fused.compiled(_fusable_softmax) if compiled else _softmax_in_place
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
    """`_softmax_in_place` in a form that compiles to one kernel, which reads the logits twice and overwrites them."""
    exact = logits.to(weight.dtype)
    largest = exact.amax(-1, keepdim=True)
    log_total = largest + (exact - largest).exp().sum(-1, keepdim=True).log()
    is_wanted = torch.arange(logits.shape[1], device=logits.device) == wanted
    logits.copy_(weight * ((exact - log_total).exp() - is_wanted.to(weight.dtype)))
    return log_total
