"""The sections of a training config. docs/config.md describes every key."""

from pathlib import Path
from typing import Annotated, Literal, Self, TypeVar

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from data_prep import is_url
from looped_common import limits
from looped_common.settings import Settings, Tree
from pipeline.model import MAX_LOOPS
from pipeline.model.looped_lm import Recompute
from pipeline.runtime.devices import Precision
from pipeline.runtime.experiment import LENGTHS, PARENTS

Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
LoopCount = Annotated[int, Field(ge=1, le=MAX_LOOPS)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]

T = TypeVar("T")
_OPERATIONAL = object()
# Marks a key that cannot change the weights, and so may differ each time a run resumes. Every other key counts.
Operational = Annotated[T, _OPERATIONAL]


def counted_keys(section: Settings) -> Tree:
    """The keys of `section` that are part of the experiment."""
    fields = type(section).model_fields
    return section.model_dump(include={key for key, field in fields.items() if _OPERATIONAL not in field.metadata})


class DataSettings(Settings):
    path: str | None = None
    recipe: Operational[str | Tree | None] = None
    mix: Annotated[dict[str, PositiveFloat], Field(min_length=1)] | None = None
    cache: Operational[str | None] = None
    mask_documents: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        for location in self.weights:
            is_url(location)  # raises for a URL with a secret in it
        if self.path and self.mix:
            raise ValueError("data.path and data.mix are both set; keep one")
        if len(self.by_name) < len(self.weights):
            raise ValueError("data.mix: two folders have the same last name, by which logs know them; rename one")
        return self

    @property
    def weights(self) -> dict[str, float]:
        """The weight of each folder or URL, the largest first."""
        given = self.mix or ({self.path: 1.0} if self.path else {})
        return dict(sorted(given.items(), key=lambda item: (-item[1], Path(item[0]).name)))

    @property
    def by_name(self) -> dict[str, float]:
        return {Path(location).name: weight for location, weight in self.weights.items()}

    @property
    def main(self) -> str | None:
        """The source with the largest weight."""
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
    trainable: Annotated[list[str], Field(min_length=1)] | None = None
    teacher: str | None = None
    teacher_loops: LoopCount | None = None
    distill_weight: Annotated[float, Field(gt=0, le=1)] = 1.0
    distill_temperature: PositiveFloat = 1.0

    micro_batch: Operational[PositiveInt | Literal["auto"]] = 8
    zero_stage: Operational[Annotated[int, Field(ge=0, le=3)]] = 1
    recompute: Operational[Recompute] = "none"
    compile: Operational[bool | None] = None
    allow_repeats: Operational[bool | list[str]] = False
    allow_untrained: Operational[bool | list[str]] = False
    checkpoint_every: Operational[NonNegativeInt] = 0
    checkpoint_minutes: Operational[NonNegativeFloat] = 30
    keep_checkpoints: Operational[PositiveInt] = 2
    milestones: Operational[list[PositiveInt | Literal["stable"]]] = []  # noqa: RUF012 (pydantic copies it)
    validate_every: Operational[NonNegativeInt] = 250
    validate_sequences: Operational[PositiveInt] = 64
    validate_loops: Operational[list[LoopCount] | None] = None
    max_skipped: Operational[PositiveInt] = 5
    timeout_minutes: Operational[Annotated[float, Field(gt=0, le=limits.TIMEOUT_MINUTES)]] = 20
    peak_tflops: Operational[PositiveFloat | None] = None
    profile: Operational[list[PositiveInt] | None] = None

    @field_validator("trainable", mode="before")
    @classmethod
    def _accept_one_pattern(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @field_validator("trainable")
    @classmethod
    def _ignore_order(cls, patterns: list[str] | None) -> list[str] | None:
        return patterns and sorted(set(patterns))

    @model_validator(mode="after")
    def _check(self) -> Self:
        for exclusive in (LENGTHS, PARENTS):
            if len(given := [key for key in exclusive if getattr(self, key.removeprefix("train."))]) > 1:
                raise ValueError(f"{given[0]} and {given[1]} are both set; keep one")
        if self.profile is not None and (len(self.profile) != 2 or self.profile[0] > self.profile[1]):
            raise ValueError("train.profile: takes the first and the last step to trace, such as [10, 12]")
        return self

    @property
    def parent(self) -> str | None:
        return self.fork_from or self.init_from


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
    trust_code: bool = False
    beside_earlier: bool = False
