"""Looped: pretraining and evaluation of looped language models.

The names exported here, and those that the docs show, are public. Every other name is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.generate.text import TextGenerator
    from pipeline.inference.loading import load_model
    from pipeline.model import LoopedLM, ModelConfig
    from pipeline.study.api import run_study

__all__ = ["LoopedLM", "ModelConfig", "TextGenerator", "load_model", "run_study"]

# Imported on first use, so that the command line starts without torch.
_LAZY_MODULES = {
    "LoopedLM": "pipeline.model",
    "ModelConfig": "pipeline.model",
    "load_model": "pipeline.inference.loading",
    "TextGenerator": "pipeline.generate.text",
    "run_study": "pipeline.study.api",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'pipeline' has no attribute '{name}'")
    return getattr(import_module(_LAZY_MODULES[name]), name)
