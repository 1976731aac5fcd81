"""All that a plugin needs: the registries, their base classes, and the parts of a block. docs/plugins.md shows how."""

from data_prep import DataGenerator
from pipeline.model import LoopState, ModelConfig
from pipeline.model.block import MLP, Attention, AttentionInputs, Block, Linear, Modulation, RMSNorm
from pipeline.model.conditioning import Gates, HistoryScheme, InitialScheme, TimeScheme
from pipeline.model.registry import HISTORY, INITIAL, TIME, VARIANTS, load_plugin
from pipeline.model.variants import Variant
from pipeline.train.objectives import OBJECTIVES, Batch, Objective
from pipeline.train.optimizers import OPTIMIZERS, SCHEDULES, Optimizer, Schedule
from pipeline.train.plugins import GENERATORS

__all__ = [
    "GENERATORS", "HISTORY", "INITIAL", "MLP", "OBJECTIVES", "OPTIMIZERS", "SCHEDULES", "TIME", "VARIANTS",
    "Attention", "AttentionInputs", "Batch", "Block", "DataGenerator", "Gates", "HistoryScheme", "InitialScheme",
    "Linear", "LoopState", "ModelConfig", "Modulation", "Objective", "Optimizer", "RMSNorm", "Schedule", "TimeScheme",
    "Variant", "load_plugin",
]  # fmt: skip
