"""All that a plugin needs: the registries, their base classes, and the parts of a block. docs/plugins.md shows how."""

from data_prep import DataGenerator
from pipeline.model import LoopState, ModelConfig
from pipeline.model.auxiliary import add_loss, log_value
from pipeline.model.block import (
    MLP,
    Attention,
    AttentionInputs,
    Block,
    Head,
    LayerAttention,
    Linear,
    Modulation,
    RMSNorm,
    attend,
)
from pipeline.model.conditioning import Gates, HistoryScheme, InitialScheme, TimeScheme
from pipeline.model.registry import EXTENSIONS, HISTORY, INITIAL, TIME, VARIANTS, load_plugin
from pipeline.model.rope import rotate
from pipeline.model.state import Core
from pipeline.model.variants import Extension, Variant
from pipeline.train.objectives import OBJECTIVES, Batch, Objective
from pipeline.train.optimizers import OPTIMIZERS, SCHEDULES, Optimizer, Schedule
from pipeline.train.plugins import GENERATORS

__all__ = [
    "EXTENSIONS", "GENERATORS", "HISTORY", "INITIAL", "MLP", "OBJECTIVES", "OPTIMIZERS", "SCHEDULES", "TIME",
    "VARIANTS", "Attention", "AttentionInputs", "Batch", "Block", "Core", "DataGenerator", "Extension", "Gates", "Head",
    "HistoryScheme", "InitialScheme", "LayerAttention", "Linear", "LoopState", "ModelConfig", "Modulation", "Objective",
    "Optimizer", "RMSNorm", "Schedule", "TimeScheme", "Variant", "add_loss", "attend", "load_plugin", "log_value",
    "rotate",
]  # fmt: skip
