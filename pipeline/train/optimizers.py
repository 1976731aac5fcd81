"""Update rules, which parameters each one trains, and the schedules of their learning rate.

DeepSpeed's own Muon is another algorithm: it clips the orthogonalised update instead of the gradient.
"""

import math
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from looped_common.errors import UserError
from pipeline.model import LoopedLM, ModelConfig
from pipeline.model.block import hidden_matrices
from pipeline.model.errors import with_defaults
from pipeline.model.registry import Registry
from pipeline.train.freezing import describe_no_match
from pipeline.train.settings import OptimSettings


class Optimizer:
    """Gives the direction of a step. The trainer then sets w ← (1 − lr·decay)·w − lr·direction."""

    moments: ClassVar[tuple[str, ...]] = ()  # its state: for each name, one number per weight, starting at zero
    matrices_only: ClassVar[bool] = False  # if true, this optimizer gets the hidden matrices, and AdamW the rest
    declared_options: ClassVar[dict[str, Any]] = {}  # as a scheme's

    def __init__(self, optim: OptimSettings, model: ModelConfig) -> None:
        self.optim, self.options = optim, with_defaults("model.options", model.options, self.declared_options)

    def direction(self, gradient: Tensor, state: dict[str, Tensor], count: int) -> Tensor:
        """The direction of the `count`th update. This changes `state`, and may change `gradient`, in place.

        It must be elementwise, since it sees only a flat shard.
        """
        raise NotImplementedError

    def transform(self, directions: Tensor) -> Tensor:
        """With `matrices_only`: the step for whole matrices of one shape, [count, rows, columns], each by itself."""
        return directions


OPTIMIZERS = Registry("optim.name", Optimizer)


@OPTIMIZERS.add("adamw")
class AdamW(Optimizer):
    moments = ("exp_avg", "exp_avg_sq")

    def direction(self, gradient: Tensor, state: dict[str, Tensor], count: int) -> Tensor:
        beta1, beta2 = self.optim.beta1, self.optim.beta2
        mean = state["exp_avg"].lerp_(gradient, 1 - beta1)
        square = state["exp_avg_sq"].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        size = torch.sqrt(square, out=gradient).div_(math.sqrt(1 - beta2**count)).add_(self.optim.eps)
        return torch.div(mean, size, out=gradient).div_(1 - beta1**count)


@OPTIMIZERS.add("muon")
class Muon(Optimizer):
    moments = ("momentum",)
    matrices_only = True

    def direction(self, gradient: Tensor, state: dict[str, Tensor], count: int) -> Tensor:
        momentum = state["momentum"].mul_(self.optim.momentum).add_(gradient)
        return gradient.add_(momentum, alpha=self.optim.momentum)  # Nesterov

    def transform(self, directions: Tensor) -> Tensor:
        """Orthogonalise, and scale so that Muon shares AdamW's learning rate."""
        return newton_schulz(directions).float() * (0.2 * math.sqrt(max(directions.shape[1:])))


def newton_schulz(matrices: Tensor) -> Tensor:
    """Push the singular values of each of [count, rows, columns] towards 1."""
    a, b, c = 3.4445, -4.775, 2.0315
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-7)
    x = (x.mT if tall else x).to(torch.bfloat16 if x.is_cuda else x.dtype)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class Rule(NamedTuple):
    """How one parameter is trained."""

    name: str
    optimizer: type[Optimizer]
    lr_scale: float
    weight_decay: float


def assign_rules(model: LoopedLM, optim: OptimSettings, plugins: Iterable[str] = ()) -> dict[str, Rule]:
    """Each trainable parameter's rule, by name. The first of `optim.groups` that matches a name applies to it."""
    parameters = dict(model.named_parameters())
    hidden = set(hidden_matrices(*model.blocks))
    if optim.muon_adapters:
        hidden |= {matrix for adapter in model.adapters for matrix in adapter.hidden_matrices()}
    modules: list[Any] = [module for module in model.modules() if hasattr(module, "undecayed")]
    undecayed = {parameter for module in modules for parameter in module.undecayed()}
    rules, idle = {}, list(optim.groups)
    for key, parameter in parameters.items():
        group = next((group for group in optim.groups if fnmatchcase(key, group.match)), None)
        idle = [other for other in idle if other is not group]
        if not parameter.requires_grad:
            continue
        name = "adamw" if OPTIMIZERS.find(optim.name, plugins).matrices_only and parameter not in hidden else optim.name
        decay = 0.0 if parameter in undecayed else optim.weight_decay
        if group is not None:
            name, decay = group.optimizer or name, decay if group.weight_decay is None else group.weight_decay
        rules[key] = Rule(name, OPTIMIZERS.find(name, plugins), group.lr_scale if group else 1.0, decay)
        if (
            rules[key].optimizer.matrices_only
            and parameter.ndim != 2
            and not (parameter.ndim == 3 and parameter in hidden)
        ):
            raise UserError(f"optim.groups: {name} trains only matrices, and {key} is none; narrow the pattern")
    if idle:
        pattern = idle[0].match
        if any(fnmatchcase(key, pattern) for key in parameters):
            raise UserError(f"optim.groups: earlier groups take all that '{pattern}' matches; move it up")
        raise UserError(f"optim.groups: {describe_no_match(pattern, parameters)}")
    return rules


class Schedule:
    """A linear warm-up, and then `shape` from the peak down to `optim.final_lr`."""

    declared_options: ClassVar[dict[str, Any]] = {}  # as a scheme's

    def __init__(self, optim: OptimSettings, steps: int, model: ModelConfig | None = None) -> None:
        self.optim, self.steps = optim, steps
        self.options = with_defaults("model.options", model.options if model else {}, self.declared_options)
        self.warmup_steps = round(optim.warmup * steps)

    def shape(self, step: int) -> float:
        """1 at the peak and 0 at the floor. The built-in schedules stop a step short of 0, so no batch is wasted."""
        raise NotImplementedError

    def lr(self, step: int) -> float:
        """The rate of `step`, counted from 1."""
        floor = self.optim.final_lr
        return self.optim.lr * min(step / max(self.warmup_steps, 1), floor + (1 - floor) * self.shape(step))

    @property
    def last_stable_step(self) -> int:
        return self.warmup_steps


SCHEDULES = Registry("optim.schedule", Schedule)


@SCHEDULES.add("wsd")
class WarmupStableDecay(Schedule):
    def shape(self, step: int) -> float:
        return min(1.0, (self.steps - step + 1) / max(self.steps - self.last_stable_step, 1))

    @property
    def last_stable_step(self) -> int:
        return self.steps - round(self.optim.decay * self.steps)


@SCHEDULES.add("cosine")
class Cosine(Schedule):
    def shape(self, step: int) -> float:
        progress = max(step - 1 - self.warmup_steps, 0) / max(self.steps - self.warmup_steps, 1)
        return (1 + math.cos(math.pi * progress)) / 2
