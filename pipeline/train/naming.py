"""Names for runs. A run's default folder follows from its recipe, so equal arms of different studies share one."""

import os
from pathlib import Path

from looped_common.files import sha256_json
from pipeline.model import ModelConfig
from pipeline.train.config import RunConfig, TrainSettings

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
