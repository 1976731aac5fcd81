"""The paper's scores, for the arms that repeat one of its runs at full size."""

import math
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from looped_common.yaml_files import read_yaml
from pipeline.model import ModelConfig
from pipeline.report.runs import Training
from pipeline.train.settings import OptimSettings

# The paper is silent on these, so any choice may be its own.
_UNSTATED = {"injection_order", "loop_gate_base", "noise_seed", "max_position_embeddings", "muon_adapters"}


@cache
def _paper() -> dict[str, Any]:
    return read_yaml(Path(__file__).with_name("published.yaml"))


def published_source() -> str:
    return _paper()["source"]


def published_scores(training: Training) -> dict[int, dict[str, float]]:
    """By executed depth and group. Empty unless the model and the recipe are the paper's."""
    if not _follows_recipe(training):
        return {}
    ours = _identity(training.config.model)
    return next((arm["scores"] for arm in _paper()["arms"] if _identity(ModelConfig(**arm["model"])) == ours), {})


def _follows_recipe(training: Training) -> bool:
    config = training.config
    recipe = _paper()["recipes"][config.model.family]
    return (
        training.seq_len == _paper()["seq_len"]
        and math.isclose(training.tokens, recipe["tokens"], rel_tol=0.01)
        and config.optim.model_dump(exclude=_UNSTATED) == OptimSettings(lr=recipe["lr"]).model_dump(exclude=_UNSTATED)
        and config.train.loop_sampling == "fixed"
        and config.train.backprop_loops is None
        and config.train.init_from is None
    )


def _identity(model: ModelConfig) -> dict[str, Any]:
    ignored = _UNSTATED | ({"history_window"} if model.history == "none" else set())
    return {key: value for key, value in asdict(model).items() if key not in ignored}
