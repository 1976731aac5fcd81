"""A study file, and the arms that it stands for. docs/studies.md describes every key."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from looped_common.errors import UserError, suggest
from looped_common.progress import warn
from looped_common.settings import Settings, Tree, find_config, flatten, merge, read_layers, read_tree, validate
from pipeline.model import ModelConfig
from pipeline.train.config import RunConfig, build_config
from pipeline.train.naming import arm_name, run_dir
from pipeline.train.settings import OptimSettings, Seed

_CONDITIONING = {"model.initial": "none", "model.history": "none", "model.time": "none", "model.state_noise": 0}
# These mean nothing without conditioning, so the plain arm may have them at their defaults.
_CONDITIONING_OPTIONS = {
    f"model.{key}": getattr(ModelConfig, key)
    for key in ("injection_order", "loop_gate_base", "noise_at_inference", "noise_in_injection")
} | {"optim.muon_adapters": OptimSettings().muon_adapters}


class StudySettings(Settings):
    format_version: Literal[1] = 1
    name: Annotated[str, Field(pattern=r"^[^/\x00-\x1f.][^/\x00-\x1f]*$")] | None = None
    base: str | Tree
    arms: list[Tree] = Field(min_length=1)
    seeds: list[Seed] | None = Field(None, min_length=1)
    baseline: str | None = None
    evaluate: Tree | Literal[False] = Field(default_factory=dict)
    analyze: Tree | Literal[False] = Field(default_factory=dict)


@dataclass(frozen=True)
class Arm:
    name: str
    config: RunConfig
    layers: list[Tree]  # what the config was built from
    baseline: str | None


@dataclass(frozen=True)
class Study:
    name: str
    source: str
    arms: list[Arm]
    settings: StudySettings

    @property
    def root(self) -> Path:
        return Path(self.arms[0].config.run.root).expanduser().absolute()

    @property
    def folder(self) -> Path:
        return self.root / "studies" / self.name

    def runs(self) -> Iterator[tuple[Arm, RunConfig]]:
        """Seed by seed, so that the first whole comparison comes early."""
        for seed in dict.fromkeys(self.settings.seeds or ()) or [None]:
            for arm in self.arms:
                yield arm, arm.config if seed is None else arm.config.updated({"train.seed": seed})


def is_study(path: Path) -> bool:
    return bool({"arms", "base"} & set(read_tree(path)))


def load_study(name: str | Path, overrides: Tree | None = None) -> Study:
    """An override changes the study if its key is one of the study's own, and otherwise every arm."""
    path, source, overrides = find_config(name), str(name), overrides or {}
    if not is_study(path):
        raise UserError(f"{source}: is no study, as it has no 'base' and 'arms'; `looped train` takes a single config")
    own = {key: value for key, value in overrides.items() if key.partition(".")[0] in StudySettings.model_fields}
    shared = {key: value for key, value in overrides.items() if key not in own}
    settings = validate(StudySettings, merge(read_tree(path), own), source)
    if settings.seeds and "train.seed" in shared:
        raise UserError(f"train.seed: {source} has seeds of its own; write seeds=[{shared['train.seed']}]")

    arms = [
        arm
        for number, entry in enumerate(settings.arms, 1)
        for arm in _expand(entry, settings, shared, path, f"{source}, arm {number}")
    ]
    arms = _with_distinct_names(_without_repeats(arms, source), source)
    arms = _with_baselines(arms, settings.baseline, source)
    study = Study(settings.name or path.stem, source, arms, settings)
    folders = Counter(run_dir(config).absolute() for _, config in study.runs())
    if shared_folder := next((folder for folder, count in folders.items() if count > 1), None):
        advice = "set run.root instead of run.dir, and give data folders different last names"
        raise UserError(f"{source}: several runs would share {shared_folder}; {advice}")
    return study


def _expand(entry: Tree, settings: StudySettings, shared: Tree, path: Path, source: str) -> Iterator[Arm]:
    changes = dict(entry)
    name, baseline, grid = changes.pop("name", None), changes.pop("baseline", None), changes.pop("grid", {})
    base = _base_layers(changes.pop("base", settings.base), path)
    axes = flatten(grid) if isinstance(grid, dict) else {"grid": None}
    for key, values in axes.items():
        if not isinstance(values, list) or not values:
            raise UserError(f"{source}: {key}: a grid gives each key a list, such as model.layout: [4x7, 7x4]")
    if settings.seeds and "train.seed" in (*axes, *flatten(changes)):
        raise UserError(f"{source}: sets train.seed, and the study has seeds too; keep one")
    reached: dict[Any, RunConfig] = {}
    for point in itertools.product(*axes.values()):
        layers = [*base, {"run.dir": None}, changes, dict(zip(axes, point, strict=True)), shared]
        config = build_config(layers, source)
        if key := _outside_recipe(config, reached.setdefault(_experiment(config), config)):
            raise UserError(f"{source}: {key} does not change what is trained; take it out of the grid")
        label = arm_name(config) if name is None else str(name)
        yield Arm(label, config, layers, None if baseline is None else str(baseline))


def _outside_recipe(config: RunConfig, twin: RunConfig) -> str | None:
    """A key in which two configs of one experiment differ, such as train.micro_batch."""
    ours, theirs = (flatten(each.model_dump(include={"train", "run"})) for each in (config, twin))
    return next((key for key in ours if ours[key] != theirs.get(key)), None)


def _base_layers(base: Any, study: Path) -> list[Tree]:
    """A base is a config's name, or a config written in place."""
    tree = dict(base) if isinstance(base, dict) else {"extends": base}
    parent = tree.pop("extends", None)
    return [*(read_layers(find_config(str(parent), beside=study)) if parent else []), tree]


def _without_repeats(arms: Iterable[Arm], source: str) -> list[Arm]:
    """A grid may reach one run twice, as with several windows and no history."""
    distinct: dict[Any, Arm] = {}
    for arm in arms:
        first = distinct.setdefault(_experiment(arm.config), arm)
        if first.config.data.recipe != arm.config.data.recipe:
            raise UserError(f"{source}: two arms differ only in data.recipe; give each a data.path of its own")
        if first.name != arm.name:
            raise UserError(f"{source}: '{first.name}' and '{arm.name}' are the same run; keep one")
        if key := _outside_recipe(first.config, arm.config):
            warn(f"{source}: two arms differ only in {key}, so they are one run, '{arm.name}', with the first's value")
    return list(distinct.values())


def _experiment(config: RunConfig) -> tuple[str, str | None]:
    """Equal for configs that train the same model, wherever they put it."""
    return run_dir(config.updated({"run.dir": None})).name, config.data.path


def _with_distinct_names(arms: Sequence[Arm], source: str) -> list[Arm]:
    """Arms of one name get the settings that tell them apart, as in `qwen-4x7 lr=0.001`."""
    renamed = []
    for arm in arms:
        alike = [_identity(other.config) for other in arms if other.name == arm.name]
        ours = _identity(arm.config)
        differing = [key for key in ours if any(other.get(key) != ours[key] for other in alike)]
        labels = [f"{key.rpartition('.')[2]}={ours[key]}" for key in differing]
        renamed.append(replace(arm, name=" ".join([arm.name, *labels])))
    if repeated := [name for name, count in Counter(arm.name for arm in renamed).items() if count > 1]:
        raise UserError(f"{source}: two arms are called '{repeated[0]}'; give one another name")
    return renamed


def _identity(config: RunConfig) -> Tree:
    return config.recipe() | {"data.data": Path(config.data.path or "").name}


def _with_baselines(arms: Sequence[Arm], default: str | None, source: str) -> list[Arm]:
    """Unless the file says otherwise, an arm is compared with itself unconditioned, or else with the first arm."""
    names = [arm.name for arm in arms]
    by_experiment = {_experiment(arm.config): arm.name for arm in arms}
    paired = []
    for arm in arms:
        baseline = arm.baseline or default
        if baseline is None:
            plain = (arm.config.updated(_CONDITIONING | options) for options in ({}, _CONDITIONING_OPTIONS))
            found = (by_experiment.get(_experiment(config)) for config in plain)
            baseline = next((name for name in found if name not in (None, arm.name)), names[0])
        if baseline not in names:
            raise UserError(f"{source}: baseline '{baseline}' is not one of the arms; {suggest(baseline, names)}")
        paired.append(replace(arm, baseline=None if baseline == arm.name else baseline))
    return paired
