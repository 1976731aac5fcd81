"""The looped model. It needs only torch and safetensors, and imports relatively, so that exports can carry it."""

from importlib import import_module
from pkgutil import iter_modules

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

# A built-in idea is one file here, which registers itself as a plugin does.
for _file in iter_modules(__path__):
    import_module(f".{_file.name}", __name__)
