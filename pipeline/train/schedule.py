"""Warm-up, stable, decay."""

from dataclasses import dataclass

from pipeline.train.config import OptimSettings


@dataclass(frozen=True)
class Schedule:
    optim: OptimSettings
    steps: int

    @property
    def last_stable_step(self) -> int:
        return self.steps - round(self.optim.decay * self.steps)

    def lr(self, step: int) -> float:
        """The rate of `step`, counted from 1. Both ramps stop one step short of zero, so no batch is wasted."""
        warmup, decay = round(self.optim.warmup * self.steps), self.steps - self.last_stable_step
        return self.optim.lr * min(step / max(warmup, 1), 1.0, (self.steps - step + 1) / max(decay, 1))
