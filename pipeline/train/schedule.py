"""Learning-rate schedules."""

import math

from pipeline.model import ModelConfig
from pipeline.model.registry import Registry
from pipeline.train.settings import OptimSettings


class Schedule:
    """A linear warm-up, and then `shape` from the peak down to `optim.final_lr`."""

    def __init__(self, optim: OptimSettings, steps: int, model: ModelConfig | None = None) -> None:
        self.optim, self.steps, self.options = optim, steps, model.options if model else {}
        self.warmup_steps = round(optim.warmup * steps)

    def shape(self, step: int) -> float:
        """1 at the peak and 0 at the floor. The built-in ones stop a step short of 0, so no batch is wasted."""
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
