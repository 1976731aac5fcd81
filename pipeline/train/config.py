"""A training config. docs/config.md describes every key."""

import math
import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from looped_common.files import sha256_json
from looped_common.settings import Settings, Tree, flatten, merge, validate
from pipeline.devices import Precision
from pipeline.model import MAX_LOOPS, ModelConfig, ModelFolder
from pipeline.model.looped_lm import Recompute

Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
LoopCount = Annotated[int, Field(ge=1, le=MAX_LOOPS)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]


class DataSettings(Settings):
    path: str | None = None
    recipe: str | Tree | None = None


class TrainSettings(Settings):
    tokens: PositiveInt | None = None
    steps: PositiveInt | None = None
    global_batch: PositiveInt = 1280
    seed: Seed = 42
    precision: Precision = "auto"
    init_from: str | None = None
    fork_from: str | None = None
    loop_sampling: Literal["fixed", "lognormal_poisson", "uniform"] = "fixed"
    backprop_loops: LoopCount | None = None
    shortcut_weight: NonNegativeFloat = 0.1
    consistency_weight: NonNegativeFloat = 0.1

    # From here on, nothing changes the experiment: these may differ each time a run resumes.
    micro_batch: PositiveInt = 8
    zero_stage: Annotated[int, Field(ge=0, le=3)] = 1
    recompute: Recompute = "none"
    compile: bool | None = None
    allow_repeats: bool = False
    checkpoint_every: NonNegativeInt = 0
    checkpoint_minutes: NonNegativeFloat = 30
    keep_checkpoints: PositiveInt = 2
    milestones: list[PositiveInt | Literal["stable"]] = []  # noqa: RUF012 (pydantic copies it)
    validate_every: NonNegativeInt = 250
    validate_sequences: PositiveInt = 64
    validate_loops: list[LoopCount] | None = None
    max_skipped: PositiveInt = 5
    timeout_minutes: PositiveFloat = 20
    peak_tflops: PositiveFloat | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.tokens and self.steps:
            raise ValueError("train.tokens and train.steps are both set; keep one")
        if self.init_from and self.fork_from:
            raise ValueError("train.init_from and train.fork_from are both set; keep one")
        return self


_TRAIN_KEYS = list(TrainSettings.model_fields)
RECIPE_TRAIN_KEYS = _TRAIN_KEYS[: _TRAIN_KEYS.index("micro_batch")]


class OptimSettings(Settings):
    name: Literal["muon", "adamw"] = "muon"
    lr: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.1
    clip: NonNegativeFloat = 1.0
    warmup: Fraction = 0.05
    decay: Fraction = 0.10
    momentum: Decay = 0.95
    beta1: Decay = 0.9
    beta2: Decay = 0.95
    eps: PositiveFloat = 1e-8
    muon_adapters: bool = True

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.warmup + self.decay > 1:
            raise ValueError("optim.warmup and optim.decay are fractions of the run, and add up to more than 1")
        return self


class RunSettings(Settings):
    dir: str | None = None
    root: str = "runs"


class RunConfig(Settings):
    format_version: Literal[1] = 1
    model: ModelConfig
    data: DataSettings = DataSettings()
    train: TrainSettings = TrainSettings()
    optim: OptimSettings = OptimSettings()
    run: RunSettings = RunSettings()

    @model_validator(mode="after")
    def _check_loops(self) -> Self:
        horizon, model = self.model.shape.loops, self.model
        loops = {"fixed": horizon, "uniform": 2 * horizon - 1}.get(self.train.loop_sampling, MAX_LOOPS)
        if model.history != "none" and model.history_window > loops - 2:
            raise ValueError(
                f"model.history_window: {loops} loops reach only {max(loops - 2, 0)} lags, so lag "
                f"{model.history_window} would never train; use a smaller window, or more loops"
            )
        if model.variant == "loopformer" and loops < 2:
            raise ValueError("model.layout: model.variant loopformer needs 2 loops or more for its short path")
        return self

    def cautions(self) -> list[str]:
        """Settings that are allowed, but probably not meant."""
        model, kept, cautions = self.model, self.train.backprop_loops, []
        truncates = kept and (kept < model.shape.loops or self.train.loop_sampling != "fixed")
        if truncates and model.initial == "none" and model.variant != "huginn":
            cautions.append(
                "train.backprop_loops: with model.initial none, a truncated step sends no gradient "
                "to the prelude or the input embedding"
            )
        if model.history == "none" and model.history_window != ModelConfig.history_window:
            cautions.append("model.history_window: has no effect while model.history is none")
        return cautions

    def total_steps(self, seq_len: int) -> int | None:
        if self.train.tokens:
            return math.ceil(self.train.tokens / (self.train.global_batch * seq_len))
        return self.train.steps

    def recipe(self) -> Tree:
        """The settings that define the experiment, under dotted keys."""
        train = self.train.model_dump(include=set(RECIPE_TRAIN_KEYS))
        model = {f"model.{key}": value for key, value in asdict(self.model).items()}  # rope_scaling stays one value
        if self.model.history == "none":
            model["model.history_window"] = ModelConfig.history_window  # it has no effect
        return model | flatten({"train": train, "optim": self.optim.model_dump()})

    def updated(self, changes: Tree) -> "RunConfig":
        return validate(RunConfig, merge(self.model_dump(), changes), "config")


def build_config(layers: Iterable[Tree], source: str) -> RunConfig:
    """Lay each layer over the ones before it, and validate the result."""
    tree: Tree = {}
    for layer in layers:
        given = {key for key, value in flatten(layer).items() if value is not None}
        if given & {"train.tokens", "train.steps"}:
            # A length in steps replaces an inherited one in tokens, and the other way round.
            tree = merge(tree, {"train.tokens": None, "train.steps": None})
        if "data.path" in given and not any(key.startswith("data.recipe") for key in given):
            tree = merge(tree, {"data.recipe": None})  # an inherited recipe describes another folder
        if any(key.startswith("data.recipe.") for key in given):
            name = flatten(tree).get("data.recipe")  # the keys change an inherited recipe, and do not replace it
            tree = merge(tree, {"data.recipe.extends": name}) if isinstance(name, str) else tree
        tree = merge(tree, layer)
    flat = flatten(tree)
    if origin := flat.get("train.init_from"):
        tree = merge({"model": _inherited_model(Path(str(origin)).expanduser())}, tree)
    return validate(RunConfig, tree, source)


def _inherited_model(origin: Path) -> Tree:
    """The model keys that `train.init_from` supplies, if the folder is there yet."""
    if not origin.is_dir():
        return {}
    return asdict(ModelFolder.open(origin).config) | {"max_position_embeddings": None}


_TIME_NAMES = {"loop_gate": "lg", "branch_gate": "bg"}


def arm_name(config: RunConfig) -> str:
    """Such as `qwen-4x7-h-channel2-lg`."""
    model, shape = config.model, config.model.shape
    parts = [model.family, model.layout if shape.prelude or shape.coda else f"{shape.core}x{shape.loops}"]
    if model.variant != "standard":
        parts.append(model.variant)
    if model.initial != "none":
        parts.append(f"i-{model.initial}")
    if model.state_noise:
        parts.append(f"noise{model.state_noise:g}")
    if model.history != "none":
        parts.append(f"h-{model.history}{model.history_window}")
    if model.time != "none":
        parts.append(_TIME_NAMES.get(model.time, model.time))
    if config.optim.name != "muon":
        parts.append(config.optim.name)
    return "-".join(parts)


def run_dir(config: RunConfig) -> Path:
    if config.run.dir:
        return Path(config.run.dir).expanduser()
    model = config.model
    plain = RunConfig(model=ModelConfig(family=model.family, layout="1x1")).recipe()
    # Only what differs from the defaults is hashed, so a release that adds a key moves no run.
    changes = {key: value for key, value in config.recipe().items() if key not in plain or value != plain[key]}
    changes.pop("model.max_position_embeddings", None)  # filled in from the data
    for key in {"train.init_from", "train.fork_from"} & set(changes):
        changes[key] = os.path.normpath(changes[key])
    digest = sha256_json([model.family, Path(config.data.path or "").name, changes])[:8]
    seed = "" if config.train.seed == TrainSettings().seed else f"-seed{config.train.seed}"
    return Path(config.run.root).expanduser() / f"{arm_name(config)}{seed}-{digest}"
