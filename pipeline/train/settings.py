"""The sections of a training config. docs/config.md describes every key."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from data_prep import is_url
from looped_common import limits
from looped_common.settings import Settings, Tree
from pipeline.devices import Precision
from pipeline.model import MAX_LOOPS
from pipeline.model.looped_lm import Recompute

Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
LoopCount = Annotated[int, Field(ge=1, le=MAX_LOOPS)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
LENGTHS = ("tokens", "steps", "flops")


class DataSettings(Settings):
    path: str | None = None
    recipe: str | Tree | None = None
    mix: Annotated[dict[str, PositiveFloat], Field(min_length=1)] | None = None
    cache: str | None = None
    mask_documents: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        for location in self.weights:
            is_url(location)  # it refuses one with a secret in it
        if self.path and self.mix:
            raise ValueError("data.path and data.mix are both set; keep one")
        if len(self.by_name) < len(self.weights):
            raise ValueError("data.mix: two folders have the same last name, by which logs know them; rename one")
        return self

    @property
    def weights(self) -> dict[str, float]:
        """Each folder or URL, the heaviest first."""
        given = self.mix or ({self.path: 1.0} if self.path else {})
        return dict(sorted(given.items(), key=lambda item: (-item[1], Path(item[0]).name)))

    @property
    def by_name(self) -> dict[str, float]:
        return {Path(location).name: weight for location, weight in self.weights.items()}

    @property
    def main(self) -> str | None:
        """The source that stands for the data where only one can."""
        return next(iter(self.weights), None)


class TrainSettings(Settings):
    tokens: PositiveInt | None = None
    steps: PositiveInt | None = None
    flops: PositiveFloat | None = None
    global_batch: Annotated[int, Field(ge=1, le=limits.GLOBAL_BATCH)] = 1280
    seed: Seed = 42
    precision: Precision = "auto"
    init_from: str | None = None
    fork_from: str | None = None
    loop_sampling: Literal["fixed", "lognormal_poisson", "uniform"] = "fixed"
    loop_ramp: Fraction = 0.0
    backprop_loops: LoopCount | None = None
    objective: str = "final"
    loop_weights: Literal["uniform", "linear"] | list[NonNegativeFloat] = "uniform"
    entropy_weight: NonNegativeFloat = 0.1
    shortcut_weight: NonNegativeFloat = 0.1
    consistency_weight: NonNegativeFloat = 0.1

    # From here on, nothing changes the experiment: these may differ each time a run resumes.
    micro_batch: PositiveInt | Literal["auto"] = 8
    zero_stage: Annotated[int, Field(ge=0, le=3)] = 1
    recompute: Recompute = "none"
    compile: bool | None = None
    allow_repeats: bool | list[str] = False
    checkpoint_every: NonNegativeInt = 0
    checkpoint_minutes: NonNegativeFloat = 30
    keep_checkpoints: PositiveInt = 2
    milestones: list[PositiveInt | Literal["stable"]] = []  # noqa: RUF012 (pydantic copies it)
    validate_every: NonNegativeInt = 250
    validate_sequences: PositiveInt = 64
    validate_loops: list[LoopCount] | None = None
    max_skipped: PositiveInt = 5
    timeout_minutes: Annotated[float, Field(gt=0, le=limits.TIMEOUT_MINUTES)] = 20
    peak_tflops: PositiveFloat | None = None
    profile: list[PositiveInt] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        for exclusive in (LENGTHS, ("init_from", "fork_from")):
            if len(given := [key for key in exclusive if getattr(self, key)]) > 1:
                raise ValueError(f"train.{given[0]} and train.{given[1]} are both set; keep one")
        if self.profile is not None and (len(self.profile) != 2 or self.profile[0] > self.profile[1]):
            raise ValueError("train.profile: takes the first and the last step to trace, such as [10, 12]")
        return self

    @property
    def parent(self) -> str | None:
        return self.fork_from or self.init_from


_TRAIN_KEYS = list(TrainSettings.model_fields)
RECIPE_TRAIN_KEYS = _TRAIN_KEYS[: _TRAIN_KEYS.index("micro_batch")]


class Group(Settings):
    """What differs for the parameters whose names match a shell pattern."""

    match: str
    lr_scale: NonNegativeFloat = 1.0
    weight_decay: NonNegativeFloat | None = None
    optimizer: str | None = None


class OptimSettings(Settings):
    name: str = "muon"
    lr: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.1
    clip: NonNegativeFloat = 1.0
    schedule: str = "wsd"
    warmup: Fraction = 0.05
    decay: Fraction = 0.10
    final_lr: Fraction = 0.0
    momentum: Decay = 0.95
    beta1: Decay = 0.9
    beta2: Decay = 0.95
    eps: PositiveFloat = 1e-8
    muon_adapters: bool = True
    groups: list[Group] = []  # noqa: RUF012

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.schedule == "wsd" and self.warmup + self.decay > 1:
            raise ValueError("optim.warmup and optim.decay are fractions of the run, and add up to more than 1")
        return self


class RunSettings(Settings):
    dir: str | None = None
    root: str = "runs"
    allow_changed_code: bool = False
    beside_earlier: bool = False
