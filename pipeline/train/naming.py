"""Names for runs. A run's default folder follows from its recipe, so equal arms of different studies share one."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from looped_common.errors import UserError
from looped_common.files import sha256_json
from looped_common.settings import Tree, validate
from pipeline.model import ModelConfig, ModelError, ModelFolder
from pipeline.runs.freshness import identify_weights
from pipeline.runs.run_folder import RunFolder
from pipeline.train.config import RunConfig
from pipeline.train.settings import TrainSettings

_TIME_NAMES = {"loop_gate": "lg", "branch_gate": "bg"}


def arm_name(config: RunConfig) -> str:
    """Such as `qwen-4x7-h-channel2-lg`."""
    model, shape = config.model, config.model.shape
    parts = [
        model.family,
        model.layout if shape.prelude or shape.coda else f"{shape.core}x{shape.loops}",
        model.variant != "standard" and model.variant,
        model.initial != "none" and f"i-{model.initial}",
        model.state_noise > 0 and f"noise{model.state_noise:g}",
        model.history != "none" and f"h-{model.history}{model.history_window}",
        model.time != "none" and _TIME_NAMES.get(model.time, model.time),
        model.loop_norm and "loopnorm",
        model.residual_scale != 1 and "scaled",
        config.train.objective != "final" and config.train.objective,
        config.optim.name != "muon" and config.optim.name,
    ]
    return "-".join(str(part) for part in parts if part)


def run_dir(config: RunConfig) -> Path:
    """A parent counts by its weights, however its path is spelled, and its runs are still found once it is gone."""
    if config.run.dir:
        return Path(config.run.dir).expanduser()
    root = Path(config.run.root).expanduser()
    if not (parent := config.train.parent):
        return root / _folder_name(config)
    weights = parent_weights(parent)
    for run in map(RunFolder, sorted(root.glob(f"{arm_name(config)}-*"))):
        with suppress(UserError):
            if _is_same_parent(run.info()["parent"], parent, weights) and _differs_only_in_parent(run, config):
                return run.path
    return root / _folder_name(config, weights or os.path.normpath(parent))


def parent_weights(path: str) -> str | None:
    """The hash of the weights that stand at `path`, if any do."""
    try:
        folder = ModelFolder.open(path)
    except ModelError:
        return None
    return identify_weights(folder.weights)["weights_sha256"]


def _differs_only_in_parent(run: RunFolder, config: RunConfig) -> bool:
    return _folder_name(validate(RunConfig, run.config(), str(run.path))) == _folder_name(config)


def _is_same_parent(theirs: Tree | None, path: str, weights: str | None) -> bool:
    if theirs is None:
        return False
    if weights is not None:
        return theirs["weights_sha256"] == weights
    return Path(theirs["path"]).resolve() == Path(path).expanduser().resolve()


def _folder_name(config: RunConfig, parent: str | None = None) -> str:
    plain = _plain_recipe(config.model.family)
    # Only what differs from the defaults is hashed, so a release that adds a key moves no run.
    changes = {key: value for key, value in config.recipe().items() if key not in plain or value != plain[key]}
    changes.pop("model.max_position_embeddings", None)  # filled in from the data
    changes |= dict.fromkeys({"train.init_from", "train.fork_from"} & set(changes), parent)
    digest = sha256_json([config.model.family, Path(config.data.path or "").name, changes])[:8]
    seed = "" if config.train.seed == TrainSettings().seed else f"-seed{config.train.seed}"
    return f"{arm_name(config)}{seed}-{digest}"


@cache
def _plain_recipe(family: str) -> Tree:
    return RunConfig(model=ModelConfig(family=family, layout="1x1")).recipe()
