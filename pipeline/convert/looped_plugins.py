"""The plugins that this model needs, whose text is at the end, and a stub of the Looped package that they import."""

import builtins
import sys
from types import ModuleType
from typing import Any

from pipeline.model.registry import Plugin, Registry

# A file may also define parts of training, which an export never runs.
_IDLE_REGISTRIES = ("GENERATORS", "OBJECTIVES", "OPTIMIZERS", "SCHEDULES")
_IDLE_CLASSES = ("Batch", "DataGenerator", "Objective", "Optimizer", "Schedule")
_WRAPPERS = ("looped_plugins", "looped_serving", "modeling_looped")


class _IdleRegistry(Registry):
    def __missing__(self, name: str) -> type:
        return type(name, (), {})  # a built-in part, to subclass


def _stand_ins() -> dict[str, ModuleType]:
    # The wrapper has imported all the model's files by now.
    loaded = {key.rpartition(".")[2]: file for key, file in sys.modules.items() if key.startswith(f"{__package__}.")}
    files = {name: file for name, file in loaded.items() if name not in _WRAPPERS}
    names = {key: value for file in files.values() for key, value in vars(file).items() if not key.startswith("_")}
    names |= {name: _IdleRegistry(name) for name in _IDLE_REGISTRIES}
    names |= {name: type(name, (), {}) for name in _IDLE_CLASSES}
    root, extend, model = map(ModuleType, ("pipeline", "pipeline.extend", "pipeline.model"))
    vars(extend).update(names)
    vars(model).update(names | files)
    vars(root).update(names, extend=extend, model=model)
    packages = {each.__name__: each for each in (root, extend, model)}
    return packages | {f"pipeline.model.{name}": file for name, file in files.items()}


_STAND_INS = _stand_ins()


def _import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> ModuleType:
    """Import Looped from the stubs even if it is installed, since this folder's model is not made of its classes."""
    if level or name.partition(".")[0] not in ("pipeline", "data_prep", "looped_common"):
        return builtins.__import__(name, globals, locals, fromlist, level)
    if name not in _STAND_INS:
        raise ImportError(f"an export has no {name}; a model's plugin may import pipeline.extend and pipeline.model")
    return _STAND_INS[name if fromlist else "pipeline"]


def run_plugin(name: str, source: str) -> None:
    plugin = Plugin(name, source)
    module = ModuleType(f"looped_plugin_{plugin.code}_{id(_STAND_INS):x}")
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
    plugin.load(module=module)
