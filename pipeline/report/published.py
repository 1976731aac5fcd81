"""The paper's scores, and whether an arm repeats the run that got them."""

import math
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from looped_common.yaml_files import read_yaml
from pipeline.model import ModelConfig
from pipeline.model.config import FAMILIES
from pipeline.report.runs import Training
from pipeline.train.settings import OptimSettings, TrainSettings

# The paper is silent on these keys, so any value may match it.
_UNSTATED = {"injection_order", "loop_gate_base", "noise_seed", "max_position_embeddings", "muon_adapters"}
_FINAL_RATES = (0.1, 0.0)  # the authors' code, and the default, which the paper's configs once had
_METHOD = ("loop_sampling", "loop_ramp", "backprop_loops", "objective", "init_from", "trainable")


@cache
def _paper() -> dict[str, Any]:
    return read_yaml(Path(__file__).with_name("published.yaml"))


def published_source() -> str:
    return _paper()["source"]


def published_scores(training: Training) -> dict[int, dict[str, float]]:
    """The paper's scores by executed depth and group, if it has this layout and conditioning under this optimizer."""
    if training.config.optim.name != "muon":
        return {}
    ours = _design(training.config.model)
    return next((arm["scores"] for arm in _paper()["arms"] if _design(ModelConfig(**arm["model"])) == ours), {})


def departures(training: Training) -> list[str]:
    """How a run of one of the paper's arms falls short of repeating it."""
    config, family = training.config, training.config.model.family
    recipe, full_size = _paper()["recipes"][family], ModelConfig(family=family, layout=config.model.layout)
    optimizers = [OptimSettings(lr=recipe["lr"], final_lr=end).model_dump(exclude=_UNSTATED) for end in _FINAL_RATES]
    same = {
        "widths": all(getattr(config.model, key) == getattr(full_size, key) for key in FAMILIES[family]),
        "sequence length": training.seq_len == _paper()["seq_len"],
        "tokens": math.isclose(training.tokens, recipe["tokens"], rel_tol=0.01),
        "optimizer settings": config.optim.model_dump(exclude=_UNSTATED) in optimizers,
        "training method": all(getattr(config.train, key) == getattr(TrainSettings(), key) for key in _METHOD),
        "data settings": not (config.data.mix or config.data.mask_documents),
    }
    return [name for name, is_same in same.items() if not is_same]


def _design(model: ModelConfig) -> dict[str, Any]:
    ignored = _UNSTATED | set(FAMILIES[model.family]) | ({"history_window"} if model.history == "none" else set())
    return {key: value for key, value in asdict(model).items() if key not in ignored}
