"""What one micro-batch minimises."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from data_prep import IGNORE
from looped_common.errors import UserError
from pipeline.model import Context, LoopedLM, LoopState, ModelConfig
from pipeline.model.registry import Registry
from pipeline.model.variants import Variant, exit_distribution
from pipeline.train import fused
from pipeline.train.batches import MicroBatch
from pipeline.train.draws import Paths
from pipeline.train.loss import cross_entropy
from pipeline.train.settings import TrainSettings

Losses = dict[str, Tensor]


@dataclass(frozen=True)
class Batch:
    """One micro-batch, and the model to run on it. Its means are right however targets fall among the ranks."""

    model: LoopedLM
    inputs: Tensor  # [batch, length]
    labels: Tensor  # what each position must predict, or −100
    paths: Paths
    context: Context
    train: TrainSettings
    targets: Tensor  # how many the step's average micro-batch has, over all ranks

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

        Also each token's plain loss, without gradients. Stack several read-outs in one call, since each call keeps
        a gradient as large as the head.
        """
        shape = read_outs.shape[:-1]
        weights = (weights * (self.labels != IGNORE) / self.targets).expand(shape).flatten()
        targets = self.labels.clamp(min=0).expand(shape).flatten()
        head, compiled = self.model.lm_head.weight, bool(self.train.compile)
        total, losses = cross_entropy(read_outs.flatten(0, -2), head, targets, weights, compiled=compiled)
        return total, losses.view(shape)


class Objective:
    def __init__(self, train: TrainSettings, model: ModelConfig) -> None:
        """Raise a ValueError here for settings that it cannot honour."""
        self.train, self.options = train, model.options

    def __call__(self, batch: Batch) -> Losses:
        """`loss`, the last loop's cross-entropy; `objective`, to be minimised in its place; and more to log."""
        raise NotImplementedError

    def read_outs(self, loops: int) -> int:
        """How many loops go through the coda and the head, for counting FLOPs and memory."""
        return 1


def measure(model: LoopedLM, objective: Objective, batch: MicroBatch, paths: Paths, targets: Tensor) -> Losses:
    """One micro-batch's forward pass."""
    is_compiled = bool(objective.train.compile)
    context = batch.context(sparse=is_compiled and batch.inputs.is_cuda)
    if is_compiled and fused.is_fusable(model.config):
        context = replace(context, stand_in=fused.stand_in(model))
    losses = objective(Batch(model, batch.inputs, batch.labels, paths, context, objective.train, targets))
    if not (
        isinstance(losses, dict) and "loss" in losses and all(getattr(each, "ndim", 1) == 0 for each in losses.values())
    ):
        raise UserError(f"train.objective: {objective.train.objective} must return a dict of 0-d tensors, with 'loss'")
    return losses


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
        """Each loop's weights, and what else to log; its `objective` is added to the loss."""
        named = {"uniform": [1.0] * len(read_outs), "linear": [loop + 1.0 for loop in range(len(read_outs))]}
        given = self.train.loop_weights
        weights = torch.tensor(given if isinstance(given, list) else named[given], device="cpu")
        return (weights / weights.sum()).to(read_outs.device, non_blocking=True)[:, None, None], {}

    def read_outs(self, loops: int) -> int:
        return loops


@OBJECTIVES.add("exit_gate")
class ExitGate(EveryLoop):
    """Ouro's: the loss expected over where each token exits, less `entropy_weight` times that choice's entropy."""

    def __init__(self, train: TrainSettings, model: ModelConfig) -> None:
        super().__init__(train, model)
        if model.part("variant").exit_logit is Variant.exit_logit:
            raise UserError(f"train.objective: model.variant {model.variant} has no exit gate; ouro has one")

    def weigh(self, batch: Batch, read_outs: Tensor) -> tuple[Tensor, Losses]:
        log_p = exit_distribution(batch.model.variant.exit_logit(read_outs))  # type: ignore[arg-type]
        p = log_p.exp()
        entropy = batch.mean(-(p * log_p).sum(0))
        depth = (batch.mean(p) * torch.arange(1, len(p) + 1, device=p.device)).sum()
        return p, {"objective": -self.train.entropy_weight * entropy, "exit_entropy": entropy, "exit_loop": depth}
