"""A training config: its layers of settings, the plugins that it needs, and the experiment that it defines."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import field_serializer, field_validator, model_validator

from looped_common.errors import UserError
from looped_common.settings import Settings, Tree, flatten, merge, validate
from pipeline.inference.loading import identify_model
from pipeline.model import MAX_LOOPS, LoopedLM, ModelConfig, ModelFolder
from pipeline.model.cost import skeleton
from pipeline.model.errors import check_known
from pipeline.model.registry import LOADED, Plugin, Registry, blame_plugin
from pipeline.runtime.experiment import LENGTHS, Experiment
from pipeline.runtime.run_folder import run_of, weights_at
from pipeline.train.draws import Paths, draw_paths
from pipeline.train.freezing import freeze
from pipeline.train.objectives import OBJECTIVES, Objective
from pipeline.train.optimizers import OPTIMIZERS, SCHEDULES, Schedule
from pipeline.train.plugins import GENERATORS, load_plugins, uncarried_imports
from pipeline.train.settings import DataSettings, OptimSettings, RunSettings, TrainSettings, counted_keys


class RunConfig(Settings):
    """A training config. It holds each plugin's text, so every copy carries the code. Reading one back runs no code."""

    format_version: Literal[1] = 1
    model: ModelConfig
    data: DataSettings = DataSettings()
    train: TrainSettings = TrainSettings()
    optim: OptimSettings = OptimSettings()
    run: RunSettings = RunSettings()
    plugins: list[Plugin] = []  # noqa: RUF012 (pydantic copies it)

    @field_validator("model", mode="before")
    @classmethod
    def _gather_extensions(cls, keys: Any) -> Any:
        return ModelConfig.gathered(keys) if isinstance(keys, Mapping) else keys

    @field_serializer("model")
    def _spread_extensions(self, model: ModelConfig) -> dict[str, Any]:
        return model.all_keys()

    @model_validator(mode="after")
    def _check(self) -> Self:
        horizon, model = self.model.shape.loops, self.model
        loops = {"fixed": horizon, "uniform": 2 * horizon - 1}.get(self.train.loop_sampling, MAX_LOOPS)
        if model.history != "none" and model.history_window > loops - 2:
            raise ValueError(
                f"model.history_window: {loops} loops reach only {max(loops - 2, 0)} lags, so lag "
                f"{model.history_window} would never train; use a smaller window, or more loops"
            )
        if all(code in LOADED for code in (*self.codes, *model.plugins)):
            if model.part("variant").trains_short_path and loops < 2:
                raise ValueError(
                    f"model.layout: model.variant {model.variant} needs 2 loops or more for its short path"
                )
            self._check_teacher(self.objective().uses_teacher)
            self.schedule(1)
            for name in self.optimizer_names:
                OPTIMIZERS.find(name, self.codes)
        return self

    def _check_teacher(self, is_needed: bool) -> None:
        train = self.train
        if is_needed and not train.teacher:
            raise ValueError(f"train.teacher is missing; train.objective {train.objective} needs a model folder there")
        if train.teacher and not is_needed:
            raise ValueError(f"train.teacher: train.objective {train.objective} has no use for it; choose distill")

    @property
    def codes(self) -> list[str]:
        return [plugin.code for plugin in self.plugins]

    @property
    def optimizer_names(self) -> list[str]:
        return [self.optim.name, *filter(None, (group.optimizer for group in self.optim.groups))]

    def skeleton(self) -> LoopedLM:
        """The model's shapes, with all frozen that does not train."""
        return freeze(skeleton(self.model), self.train.trainable)

    def objective(self) -> Objective:
        return OBJECTIVES.find(self.train.objective, self.codes)(self.train, self.model)

    def schedule(self, steps: int) -> Schedule:
        return SCHEDULES.find(self.optim.schedule, self.codes)(self.optim, steps, self.model)

    def paths(self, steps: Iterable[int], last_step: int) -> Iterator[Paths]:
        return draw_paths(self.model, self.train, steps, last_step)

    @property
    def freezes_loop_mix(self) -> bool:
        has_mix = "loop_mix" in self.model.extensions and self.model.shape.loops > 1
        return has_mix and not any(fnmatchcase("loop_mix.weight", each) for each in self.train.trainable or ["*"])

    def cautions(self) -> list[str]:
        """Settings that are allowed, but probably not meant."""
        model, train, cautions = self.model, self.train, []
        if model.history == "none" and model.history_window != ModelConfig.history_window:
            cautions.append("model.history_window: has no effect while model.history is none")
        if train.objective == "final" and train.loop_weights != "uniform":
            cautions.append("train.loop_weights: has no effect while train.objective is final")
        cautions += [
            f"train.{key}: has no effect without train.teacher"
            for key in ("teacher_loops", "distill_weight", "distill_temperature")
            if not train.teacher and getattr(train, key) != getattr(TrainSettings(), key)
        ]
        if train.trainable and not train.parent:
            cautions.append("train.trainable: without train.init_from, the frozen parameters stay at random values")
        if self.freezes_loop_mix:
            cautions.append(
                "train.trainable: leaves out loop_mix.*; if that is still zero, as after a lossless import, every "
                "loop but the first does nothing"
            )
        cautions += [
            f"{plugin.name}: imports {path}, which runs neither carry nor notice changes in; move that code into it"
            for plugin in self.plugins
            for path in uncarried_imports(plugin)
        ]
        code = "".join([*(plugin.source for plugin in self.plugins), *self.declared_options()])
        return cautions + [
            f"model.options.{key}: no plugin of this run mentions it" for key in model.options if key not in code
        ]

    def declared_options(self) -> list[str]:
        """The keys of `model.options` that the run's parts declare."""
        if not all(code in LOADED for code in (*self.codes, *self.model.plugins)):
            return []
        parts = [registry.find(name, self.codes) for registry, name in self._training_parts()]
        return [*self.model.declared_options(), *(key for part in parts for key in part.declared_options)]

    def known_options(self) -> list[str]:
        """Those that are declared, and those that a plugin's code spells as a string."""
        code = "".join(plugin.source for plugin in self.plugins).replace("'", '"')
        return [*self.declared_options(), *(key for key in self.model.options if f'"{key}"' in code)]

    def _training_parts(self) -> list[tuple[Registry, str]]:
        names = [(OBJECTIVES, self.train.objective), (SCHEDULES, self.optim.schedule)]
        return names + [(OPTIMIZERS, name) for name in self.optimizer_names]

    def experiment(self) -> Experiment:
        """The experiment, as far as the config and the models that it names tell. A `Job` adds data and code."""
        parent = self.train.parent and weights_at(Path(self.train.parent).expanduser())
        teacher = identify_model(self.train.teacher) if self.train.teacher else None
        defaults = _default_settings(self.model.family)
        return Experiment(self.counted_settings(), parent=parent, teacher=teacher, defaults=defaults)

    def counted_settings(self) -> Tree:
        """The keys that are part of the experiment, dotted."""
        model = {f"model.{key}": value for key, value in self.model.all_keys().items() if key != "plugins"}
        if self.model.history == "none":
            model["model.history_window"] = ModelConfig.history_window  # the window has no effect
        sections = flatten({name: counted_keys(getattr(self, name)) for name in ("train", "optim", "data")})
        names = {"data.path": Path(self.data.path or "").name, "data.mix": self.data.mix and self.data.by_name}
        return model | sections | names | {"plugins": sorted(self.codes)}

    def updated(self, changes: Tree) -> "RunConfig":
        return _validate(merge(self.model_dump(), changes), "config")

    def without_idle_plugins(self) -> "RunConfig":
        """Drop unused plugins, so that editing a plugin, or its options, leaves the runs that do not use it alone."""
        used = {
            *self.model.plugins,
            *(registry.provider(name, self.codes) for registry, name in self._training_parts()),
        }
        kept = [plugin for plugin in self.plugins if plugin.code in used or plugin.code not in LOADED]
        slim = self.model_copy(update={"plugins": kept})
        if not slim.declared_options() and (kept or not self.plugins):
            return slim
        options = {key: value for key, value in self.model.options.items() if key in slim.known_options()}
        return slim.model_copy(update={"model": replace(self.model, options=options)})


@cache
def _default_settings(family: str) -> Tree:
    return RunConfig(model=ModelConfig(family=family, layout="1x1")).counted_settings()


def build_config(layers: Iterable[Tree], source: str) -> RunConfig:
    """Lay each layer over the ones before it, run the plugins that they name, and validate the result."""
    tree: Tree = {}
    plugins: list[Plugin] = []
    for layer in layers:
        given = {key for key, value in flatten(layer).items() if value is not None}
        if given.intersection(LENGTHS):
            tree = merge(tree, dict.fromkeys(LENGTHS))  # one way to give the length replaces another
        if given & (places := {"data.path", "data.mix"}):
            tree = merge(tree, dict.fromkeys(places))
            if not any(key.startswith("data.recipe") for key in given):
                tree = merge(tree, {"data.recipe": None})  # an inherited recipe describes another folder
        if any(key.startswith("data.recipe.") for key in given):
            name = flatten(tree).get("data.recipe")  # the keys change an inherited recipe, and do not replace it
            tree = merge(tree, {"data.recipe.extends": name}) if isinstance(name, str) else tree
        plugins += load_plugins(layer.get("plugins"), source)
        tree = merge(tree, layer)
    options = [key.split(".")[2] for key in flatten(tree) if key.startswith("model.options.")]
    if origin := flatten(tree).get("train.init_from"):
        tree = merge({"model": _inherited_model(Path(str(origin)).expanduser())}, tree)
    plugins = list({plugin.code: plugin for plugin in reversed(plugins)}.values())[::-1]
    if isinstance(tree.get("model"), dict):
        tree = merge(tree, {"model.plugins": [plugin.code for plugin in plugins]})
    generator = flatten(tree).get("data.recipe.generator.name")
    if makers := [asdict(plugin) for plugin in plugins if str(generator) in GENERATORS.added_by(plugin.code)]:
        tree = merge(tree, {"data.recipe.plugins": makers})
    return _validate(merge(tree, {"plugins": [asdict(plugin) for plugin in plugins]}), source, options)


def _validate(tree: Tree, source: str, options: Iterable[str] = ()) -> RunConfig:
    """`options` are the keys that the user gave under `model.options`."""
    try:
        config = validate(RunConfig, tree, source)
        if config.declared_options():
            check_known("model.options", options, config.known_options())
        return config.without_idle_plugins()
    except UserError:
        raise
    except Exception as error:
        if blamed := blame_plugin(error):
            raise UserError(blamed) from error
        raise


def _inherited_model(origin: Path) -> Tree:
    """The model keys that `train.init_from` supplies, if the folder is there yet."""
    if (run := run_of(origin)) and run.has_lost_weights():
        keys = run.config()["model"]
    else:
        keys = ModelFolder.open(origin).config.as_dict() if origin.is_dir() else {}
    return keys and keys | {"max_position_embeddings": None}
