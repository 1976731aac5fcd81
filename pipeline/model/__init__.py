"""The looped model. It needs only torch and safetensors, and imports relatively, so that exports can carry it."""

from .config import ModelConfig
from .errors import ModelError
from .folder import ModelFolder
from .layout import MAX_LOOPS, Layout, check_loops
from .looped_lm import LoopedLM, load_model
from .state import Context, LoopState, Site

__all__ = [
    "MAX_LOOPS",
    "Context",
    "Layout",
    "LoopState",
    "LoopedLM",
    "ModelConfig",
    "ModelError",
    "ModelFolder",
    "Site",
    "check_loops",
    "load_model",
]
