"""A study file, and the arms that it stands for. docs/studies.md describes every key."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from looped_common import limits
from looped_common.errors import UserError, suggest
from looped_common.progress import warn
from looped_common.settings import Settings, Tree, find_config, flatten, merge, read_layers, read_tree, validate
from pipeline.model import ModelConfig
from pipeline.runtime.migrations import is_unused
from pipeline.runtime.study_folder import Question, spelled
from pipeline.study.imports import Import
from pipeline.train.config import RunConfig, build_config
from pipeline.train.plugins import load_plugins
from pipeline.train.settings import OptimSettings, Seed

_CONDITIONING = {"model.initial": "none", "model.history": "none", "model.time": "none", "model.state_noise": 0}
# These keys mean nothing without conditioning, so the plain arm may have them at their defaults.
_CONDITIONING_OPTIONS = {
    f"model.{key}": getattr(ModelConfig, key)
    for key in ("injection_order", "loop_gate_base", "noise_at_inference", "noise_in_injection")
} | {"optim.muon_adapters": OptimSettings().muon_adapters}
_ANY_RATE = {"optim.lr": 1.0}
_SHARED_BY_QUESTIONS = {
    "seeds",
    "evaluate",
    "analyze",
    "imports",
    "parent",
    "extend_tuning",
}  # in a study with questions


class StudySettings(Settings):
    format_version: Literal[1] = 1
    name: Annotated[str, Field(pattern=r"^[^/\x00-\x1f.][^/\x00-\x1f]*$")] | None = None
    plugins: str | list[str] | None = None
    imports: list[Import] = Field(default_factory=list)
    parent: str | None = None
    base: str | Tree | None = None
    arms: list[Tree] = Field(default_factory=list)
    questions: dict[str, str] = Field(default_factory=dict)  # other studies, and the title of each
    seeds: list[Seed] | None = Field(None, min_length=1)
    baseline: str | Literal[False] | None = None
    tune: Tree = Field(default_factory=dict)
    extend_tuning: int | None = Field(None, ge=0, le=20)
    evaluate: Tree | Literal[False] = Field(default_factory=dict)
    analyze: Tree | Literal[False] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.questions and (self.arms or self.base is not None or self.baseline is not None):
            raise ValueError("questions: bring their own base, arms and baselines; leave those out")
        if self.parent is not None and self.evaluate is False:
            raise ValueError("parent: is scored as the arms are, so evaluate cannot be false")
        if not self.questions and (self.base is None or not self.arms):
            raise ValueError(f"{'base' if self.base is None else 'arms'} is missing or empty; a study needs both")
        return self


@dataclass(frozen=True)
class Arm:
    name: str
    config: RunConfig  # at the first point of `tune`
    layers: list[Tree]  # what the config was built from
    baseline: str | None
    tune: list[Tree]  # the settings to choose among, if any


@dataclass(frozen=True)
class Study:
    name: str
    source: str
    arms: list[Arm]
    settings: StudySettings
    questions: list[Question]

    @property
    def root(self) -> Path:
        return Path(self.arms[0].config.run.root).expanduser().absolute()

    @property
    def folder(self) -> Path:
        return self.root / "studies" / self.name

    @property
    def is_tuned(self) -> bool:
        return any(arm.tune for arm in self.arms)

    def runs(self, chosen: Mapping[str, Tree] | None = None) -> Iterator[tuple[Arm, RunConfig]]:
        """Seed by seed, so that the first whole comparison comes early. `chosen` has tuned settings, by arm."""
        for seed in dict.fromkeys(self.settings.seeds or ()) or [None]:
            for arm in self.arms:
                yield arm, self._config(arm, seed, (chosen or {}).get(arm.name, {}))

    def trials(self) -> Iterator[tuple[Arm, Tree, RunConfig]]:
        """Each arm's first seed at each point of its `tune`."""
        return ((arm, point, self.trial(arm, point)) for arm in self.arms for point in arm.tune)

    def trial(self, arm: Arm, point: Tree) -> RunConfig:
        return self._config(arm, self.settings.seeds[0] if self.settings.seeds else None, point)

    def _config(self, arm: Arm, seed: int | None, point: Tree) -> RunConfig:
        config = build_config([*arm.layers, point], f"{self.source}, tune") if point else arm.config
        return config if seed is None else config.updated({"train.seed": seed})


def is_study(path: Path) -> bool:
    return bool({"arms", "base", "questions"} & set(read_tree(path)))


def load_study(name: str | Path, overrides: Tree | None = None) -> Study:
    """An override changes the study if its key is one of the study's own, and otherwise every arm."""
    path, source, overrides = find_config(name), str(name), overrides or {}
    own = _own_keys(overrides)
    shared = {key: value for key, value in overrides.items() if key not in own}
    settings = _read_settings(path, own, source)
    if settings.seeds and "train.seed" in shared:
        raise UserError(f"train.seed: {source} has seeds of its own; write seeds=[{shared['train.seed']}]")

    if settings.questions:
        arms, questions = _gather(settings, shared, path, source)
    else:
        arms, questions = _arms(settings, shared, path, source), []
    study = Study(settings.name or path.stem, source, arms, settings, questions)
    later_trials = [config for arm, point, config in study.trials() if point is not arm.tune[0]]
    folders = Counter(_named_folder(config) for config in [*(each for _, each in study.runs()), *later_trials])
    if shared_folder := next((folder for folder, count in folders.items() if count > 1), None):
        advice = "set run.root instead of run.dir, and give data folders different last names"
        raise UserError(f"{source}: several runs would share {shared_folder}; {advice}")
    return study


def make_imports(name: str | Path, overrides: Tree) -> None:
    """Call it before `load_study`, since an arm takes its model keys from `train.init_from`."""
    for each in _read_settings(find_config(name), _own_keys(overrides), str(name)).imports:
        each.make()


def _own_keys(overrides: Tree) -> Tree:
    return {key: value for key, value in overrides.items() if key.partition(".")[0] in StudySettings.model_fields}


def _read_settings(path: Path, changes: Tree, source: str) -> StudySettings:
    if not is_study(path):
        raise UserError(f"{source}: is no study, as it has no 'base' and 'arms'; `looped train` takes a single config")
    return validate(StudySettings, merge(read_tree(path), changes), source)


def _gather(settings: StudySettings, shared: Tree, path: Path, source: str) -> tuple[list[Arm], list[Question]]:
    """The arms of other studies, each distinct arm once, with the name and baseline that it is first given."""
    arms: dict[Any, Arm] = {}
    questions: list[Question] = []
    for name, title in settings.questions.items():
        file = find_config(name, beside=path)
        part = _read_settings(file, {"tune": settings.tune}, name)
        if keys := ", ".join(sorted(_SHARED_BY_QUESTIONS & part.model_fields_set - settings.model_fields_set)):
            raise UserError(f"{source}: '{name}' sets {keys}, which all questions share; set that here too")
        part = part.model_copy(update={"seeds": settings.seeds})
        if part.questions or any(question.name == file.stem for question in questions):
            raise UserError(f"{source}: questions: '{name}' needs arms of its own, and a file name that no other has")
        found = _arms(part, {"plugins": settings.plugins} | shared, file, name)
        names, taken = {}, {arm.name for arm in arms.values()}
        for arm in found:
            known = arms.get(_identity_with_tune(arm))
            names[arm.name] = known.name if known else f"{arm.name} ({file.stem})" if arm.name in taken else arm.name
        baselines = {names[arm.name]: arm.baseline and names[arm.baseline] for arm in found}
        for arm in found:
            renamed = replace(arm, name=names[arm.name], baseline=baselines[names[arm.name]])
            arms.setdefault(_identity_with_tune(arm), renamed)
        questions.append(Question(file.stem, title, baselines))
    return list(arms.values()), questions


def _identity_with_tune(arm: Arm) -> tuple[Any, str]:
    return _experiment(arm.config), repr(arm.tune)


def _arms(settings: StudySettings, shared: Tree, path: Path, source: str) -> list[Arm]:
    entries = {f"{source}, arm {number}": entry for number, entry in enumerate(settings.arms, 1)}
    _refuse_too_many(entries, settings, source)
    arms = [arm for where, entry in entries.items() for arm in _expand(entry, settings, shared, path, where)]
    arms = _with_distinct_names(_without_repeats(arms, source), source)
    return _with_baselines(arms, settings.baseline, source)


def _refuse_too_many(entries: Mapping[str, Tree], settings: StudySettings, source: str) -> None:
    runs = 0
    for where, entry in entries.items():
        arms = math.prod(map(len, _axes(entry.get("grid", {}), "grid", where).values()))
        trials = math.prod(map(len, _axes(entry.get("tune", settings.tune), "tune", where).values()))
        runs += arms * (trials + len(settings.seeds or [None]) - 1)
    limits.check_limit(f"{source}: the number of runs that its grids, tuning and seeds make", runs, limits.ARMS)


def _axes(grid: Any, what: str, source: str) -> dict[str, list[Any]]:
    axes: Tree = flatten(grid) if isinstance(grid, dict) else {what: None}
    for key, values in axes.items():
        if not isinstance(values, list) or not values:
            raise UserError(f"{source}: {key}: a grid gives each key a list, such as optim.lr: [1e-3, 2e-3]")
    return axes


def _points(axes: Mapping[str, list[Any]]) -> list[Tree]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _expand(entry: Tree, settings: StudySettings, shared: Tree, path: Path, source: str) -> Iterator[Arm]:
    changes = dict(entry)
    name, baseline = changes.pop("name", None), changes.pop("baseline", None)
    base = _base_layers(changes.pop("base", settings.base), path)
    axes = _axes(changes.pop("grid", {}), "grid", source)
    tuned = _axes(changes.pop("tune", settings.tune), "tune", source)
    if settings.seeds and "train.seed" in (*axes, *flatten(changes)):
        raise UserError(f"{source}: sets train.seed, and the study has seeds too; keep one")
    for key in tuned:
        if key in axes or key in flatten(shared):
            raise UserError(f"{source}: {key} is tuned, and set by a grid or on the command line too; keep one")
        if key == "train.seed" or not key.startswith(("model.", "train.", "optim.")):
            raise UserError(f"{source}: tune: takes keys of model, train and optim other than the seed, not {key}")

    reached: dict[Any, RunConfig] = {}
    below = [_with_code(layer, source) for layer in (*base, {"run.dir": None, "plugins": settings.plugins}, changes)]
    for point in _points(axes):
        layers = [*below, _with_code(point, source), _with_code(shared, source)]
        trials: dict[Any, tuple[Tree, RunConfig]] = {}
        for trial in _points(tuned):
            config = build_config([*layers, trial], source)
            experiment = _experiment(config)
            if idle := _operational_difference(config, reached.setdefault(experiment, config)):
                raise UserError(f"{source}: {idle} does not change what is trained; give it one value")
            trials.setdefault(experiment, (trial, config))
        tune, configs = zip(*trials.values(), strict=True)
        label = configs[0].experiment().name if name is None else str(name)
        yield Arm(label, configs[0], layers, None if baseline is None else str(baseline), list(filter(None, tune)))


def _with_code(layer: Tree, source: str) -> Tree:
    """Inline the plugins' text, so that an edit in mid-study cannot give an arm's seeds other code than its trials."""
    if not layer.get("plugins"):
        return layer
    return layer | {"plugins": [asdict(plugin) for plugin in load_plugins(layer["plugins"], source)]}


def _operational_difference(config: RunConfig, twin: RunConfig) -> str | None:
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
        if key := _operational_difference(first.config, arm.config):
            warn(f"{source}: two arms differ only in {key}, so they are one run, '{arm.name}', with the first's value")
    return list(distinct.values())


def _experiment(config: RunConfig) -> tuple[str, ...]:
    """A key that is equal for configs that train the same model, wherever they put it."""
    return config.experiment().folder_name, *config.data.weights


def _named_folder(config: RunConfig) -> Path:
    return Path(config.run.dir or Path(config.run.root, config.experiment().folder_name)).expanduser().absolute()


def _with_distinct_names(arms: Sequence[Arm], source: str) -> list[Arm]:
    """Arms of one name get the settings that tell them apart, as in `qwen-4x7 lr=0.001`."""
    identities = [_labels(arm.config) for arm in arms]
    values: dict[tuple[str, str], list[Any]] = {}
    for arm, identity in zip(arms, identities, strict=True):
        for key, value in identity.items():
            values.setdefault((arm.name, key), []).append(value)
    alike = Counter(arm.name for arm in arms)
    differing = {(name, key) for (name, key), seen in values.items() if seen.count(seen[0]) < alike[name]}
    renamed, spellings = [], dict[str, list[Tree]]()
    for arm, identity in zip(arms, identities, strict=True):
        ours = {key: value for key, value in identity.items() if (arm.name, key) in differing}
        name = f"{arm.name} {spelled(ours)}".strip()
        # Two paths may end in the same name.
        earlier = [other for other in spellings.setdefault(name, []) if other != ours]
        spellings[name].append(ours)
        renamed.append(replace(arm, name=f"{name} ({len(earlier) + 1})" if earlier else name))
    if repeated := [name for name, count in Counter(arm.name for arm in renamed).items() if count > 1]:
        raise UserError(f"{source}: two arms are called '{repeated[0]}'; give one another name")
    return renamed


def _labels(config: RunConfig) -> Tree:
    """The experiment's settings as a name would spell them, but for optional ones that are not in use."""
    experiment = config.experiment()
    settings = {key: value for key, value in experiment.settings.items() if not is_unused(key, value)}
    mix = config.data.mix and "+".join(f"{weight:g} {name}" for name, weight in config.data.by_name.items())
    named = {"data.data": settings.pop("data.path"), "data.mix": mix}
    named["plugins"] = "+".join(plugin.name for plugin in config.plugins)
    return {key: value for key, value in flatten(settings | named).items() if value or key not in named}


def _with_baselines(arms: Sequence[Arm], default: str | Literal[False] | None, source: str) -> list[Arm]:
    """Unless the file says otherwise, an arm is compared with itself unconditioned, or else with the first arm."""
    names, plain = dict.fromkeys(arm.name for arm in arms), _PlainArms(arms, source)
    paired = []
    for arm in arms:
        baseline = arm.baseline or (plain.nearest(arm) if default is None else default)
        if baseline is not False and baseline not in names:
            raise UserError(f"{source}: baseline '{baseline}' is not one of the arms; {suggest(baseline, names)}")
        paired.append(replace(arm, baseline=None if baseline in (False, arm.name) else str(baseline)))
    return paired


class _PlainArms:
    """The arms without conditioning, which are the others' baselines."""

    def __init__(self, arms: Sequence[Arm], source: str) -> None:
        self._first, self._source = arms[0].name, source
        plain = [arm for arm in arms if not _is_conditioned(arm.config)]
        self._by_layout = {arm.config.model.shape: arm.name for arm in reversed(plain)}
        self._at_any_rate: dict[Any, dict[float, str]] = {}
        for arm in plain:
            rates = self._at_any_rate.setdefault(_experiment(arm.config.updated(_ANY_RATE)), {})
            rates[arm.config.optim.lr] = arm.name

    def nearest(self, arm: Arm) -> str:
        """The plain arm that differs from `arm` only in its conditioning, or else in that and its learning rate."""
        twins = [arm.config.updated(_CONDITIONING | options | _ANY_RATE) for options in ({}, _CONDITIONING_OPTIONS)]
        found = [self._at_any_rate.get(_experiment(twin), {}) for twin in twins]
        names = [rates.get(arm.config.optim.lr) for rates in found]
        if _is_conditioned(arm.config):
            names += [name for rates in found if len(rates) == 1 for name in rates.values()]
        if name := next((name for name in names if name not in (None, arm.name)), None):
            return name
        similar = self._by_layout.get(arm.config.model.shape, self._first)
        if _is_conditioned(arm.config) and similar != self._first and arm.name != self._first:
            warn(
                f"{self._source}: '{arm.name}' differs from '{similar}' in more than its conditioning, so it is "
                f"compared with the first arm, '{self._first}'; give it a baseline"
            )
        return self._first


def _is_conditioned(config: RunConfig) -> bool:
    return any(getattr(config.model, key.removeprefix("model.")) != off for key, off in _CONDITIONING.items())
