"""What one micro-batch minimises: the objectives, and the batch that they are given."""

from collections import deque
from collections.abc import Iterator, Sequence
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
from pipeline.model.errors import with_defaults
from pipeline.model.registry import Registry
from pipeline.model.variants import exit_distribution
from pipeline.train import fused
from pipeline.train.draws import Paths
from pipeline.train.losses import cross_entropy, distillation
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
    teacher: tuple[Tensor, Tensor] | None = None  # its read-out of these inputs, and its head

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

    def distill(self, read_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The mean loss of [batch, length, width] against `train.teacher`, mixed as `train.distill_weight` says.

        Also returns each token's cross-entropy and KL divergence, without gradients.
        """
        if self.teacher is None:
            raise UserError(f"train.objective: {self.train.objective} distils, so it must set uses_teacher = True")
        total, losses, divergences = distillation(
            (read_out.flatten(0, 1), self.model.head_matrix()),
            (self.teacher[0].flatten(0, 1), self.teacher[1]),
            self.labels.clamp(min=0).flatten(),
            ((self.labels != IGNORE) / self.targets).flatten(),
            self.train.distill_weight,
            self.train.distill_temperature,
            bool(self.train.compile),
        )
        return total, losses.view_as(self.labels), divergences.view_as(self.labels)


class Objective:
    declared_options: ClassVar[dict[str, Any]] = {}  # as a scheme's
    uses_teacher: ClassVar[bool] = False

    def __init__(self, train: TrainSettings, model: ModelConfig) -> None:
        """Raise a ValueError here for settings that the objective cannot honour."""
        self.train, self.options = train, with_defaults("model.options", model.options, self.declared_options)

    def __call__(self, batch: Batch) -> Losses:
        """Return `loss`, the last loop's cross-entropy; any `objective` to minimise instead; and more values to log."""
        raise NotImplementedError

    def read_outs(self, loops: int) -> int:
        """How many loops go through the coda and the head, for counting FLOPs and memory."""
        return 1


def _context(model: LoopedLM, batch: MicroBatch, is_compiled: bool) -> Context:
    context = batch.context(is_compiled and batch.inputs.is_cuda, [kind.window for kind in model.attention_kinds])
    is_fused = is_compiled and fused.is_fusable(model.config)
    return replace(context, stand_in=fused.stand_in(model)) if is_fused else context


def _consult(teacher: LoopedLM, batch: MicroBatch, train: TrainSettings) -> tuple[Tensor, Tensor]:
    """The teacher runs as it would in an evaluation. It is frozen, so this keeps nothing for a backward pass."""
    context = _context(teacher, batch._replace(noise_keys=None), bool(train.compile))
    state = teacher.unroll(teacher.embed(batch.inputs, train.teacher_loops, context))
    return teacher.read_out(state), teacher.head_matrix()


def measure(
    model: LoopedLM,
    objective: Objective,
    batch: MicroBatch,
    paths: Paths,
    targets: Tensor,
    teacher: LoopedLM | None = None,
) -> Losses:
    """One micro-batch's forward pass."""
    train = objective.train
    taught = None if teacher is None else _consult(teacher, batch, train)
    context = _context(model, batch, bool(train.compile))
    given = Batch(model, batch.inputs, batch.labels, paths, context, train, targets, taught)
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


def _refuse_short_path(model: ModelConfig) -> None:
    if model.part("variant").trains_short_path:
        raise UserError(f"train.objective: model.variant {model.variant} has its own short path; use final")


@OBJECTIVES.add("distill", yields=True)
class Distill(Objective):
    """The last loop's divergence from a teacher's distribution, alone or mixed with its cross-entropy."""

    uses_teacher = True

    def __init__(self, train: TrainSettings, model: ModelConfig) -> None:
        super().__init__(train, model)
        _refuse_short_path(model)

    def __call__(self, batch: Batch) -> Losses:
        total, losses, divergences = batch.distill(batch.model.read_out(batch.last_state()))
        return {"loss": batch.mean(losses), "objective": total, "kl": batch.mean(divergences)}


@OBJECTIVES.add("every_loop")
class EveryLoop(Objective):
    """A weighted mean of each loop's loss."""

    def __init__(self, train: TrainSettings, model: ModelConfig) -> None:
        super().__init__(train, model)
        _refuse_short_path(model)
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
