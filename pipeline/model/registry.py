"""The parts that a config names, and the plugin files that add to them.

What a plugin registers is filed under the hash of its code, so two versions of one file can be loaded side by side.
"""

import ast
import hashlib
import importlib.util
import linecache
import sys
import traceback
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from .errors import ModelError, check_choice

PartT = TypeVar("PartT", bound=type)
_MODULE_PREFIX = "looped_plugin_"
_loading: ContextVar[str | None] = ContextVar("loading", default=None)


class Registry(dict[str, Any]):
    """The values that one config key accepts. As a dict, the registry holds the built-in parts."""

    def __init__(self, key: str, base: type = object) -> None:
        self.key, self.base = key, base
        self._by_plugin: dict[str, dict[str, Any]] = {}
        self._yielding: set[str] = set()
        REGISTRIES.append(self)

    def add(self, name: str, yields: bool = False) -> Callable[[PartT], PartT]:
        """A decorator for the class that `name` is to stand for.

        A built-in part `yields` its name to a plugin, if users may have had a plugin of that name before it came.
        """
        if not (isinstance(name, str) and name.replace("-", "_").isidentifier()):
            raise ModelError(f"{self.key}: register a name of letters, digits, - and _, as in .add('my_idea')")
        # A plugin may be the first to import the module that registers the built-in parts, which are not the plugin's.
        is_built_in = sys._getframe(1).f_globals.get("__name__") == self.base.__module__
        code = None if is_built_in else _loading.get()

        def register(part: PartT) -> PartT:
            parts = self if code is None else self._by_plugin.setdefault(code, {})
            if name == "none" or name in parts or name in self.keys() - self._yielding:
                raise ModelError(f"{self.key}: the name '{name}' is taken; choose another")
            if not (isinstance(part, type) and issubclass(part, self.base)):
                raise ModelError(f"{self.key}: '{name}' must be a subclass of {self.base.__name__}")
            parts[name] = part
            self._yielding |= {name} if yields else set()
            return part

        return register

    def added_by(self, code: str) -> dict[str, Any]:
        return self._by_plugin.get(code, {})

    def provider(self, name: object, plugins: Iterable[str]) -> str | None:
        """The last of `plugins` that registers `name`."""
        return next((code for code in reversed([*plugins]) if str(name) in self.added_by(code)), None)

    def parts(self, plugins: Iterable[str] = ()) -> dict[str, Any]:
        return self | {key: part for code in plugins for key, part in self.added_by(code).items()}

    def find(self, name: str, plugins: Iterable[str] = ()) -> Any:
        check_choice(self.key, name, parts := self.parts(plugins))
        return parts[name]


REGISTRIES: list[Registry] = []
INITIAL, HISTORY, TIME, VARIANTS = (Registry(f"model.{key}") for key in ("initial", "history", "time", "variant"))
EXTENSIONS = Registry("model")  # each name is a key of its own


@dataclass(frozen=True)
class Plugin:
    """A plugin file's name and text. None of its code runs before `load`."""

    name: str
    source: str

    @classmethod
    def read(cls, path: Path) -> "Plugin":
        try:
            return cls(path.name, importlib.util.decode_source(path.read_bytes()))
        except OSError as error:
            raise ModelError(f"{path}: this plugin cannot be read ({error.strerror})") from error
        except (SyntaxError, UnicodeDecodeError) as error:
            raise ModelError(f"{path}: is not UTF-8 text; save it as UTF-8") from error

    @property
    def code(self) -> str:
        """A hash that comments, docstrings and formatting do not change."""
        return _hash_code(self.source, self.name)

    def load(self, path: Path | None = None, module: ModuleType | None = None) -> str:
        """Run the plugin, once in a process, in `module` or a new one, and return `code`. Errors name `path`."""
        if (code := self.code) in LOADED:
            return code
        module = module or ModuleType(_MODULE_PREFIX + code)
        sys.modules[module.__name__] = module
        module.__file__ = shown = str(path or self.name)
        # Cache the source, so that a traceback shows the lines that ran, whatever has become of the file.
        linecache.cache[shown] = (len(self.source), None, self.source.splitlines(keepends=True), shown)
        token = _loading.set(code)
        try:
            exec(compile(self.source, shown, "exec"), vars(module))
        except Exception as error:
            for registry in REGISTRIES:
                registry.added_by(code).clear()
            raise ModelError(blame_plugin(error) or f"{shown}: {error}") from error
        finally:
            _loading.reset(token)
        if not any(registry.added_by(code) for registry in REGISTRIES):
            raise ModelError(f"{shown}: registers nothing; decorate a class, as with @INITIAL.add('my_idea')")
        LOADED[code] = self
        return code

    def write(self, folder: Path) -> None:
        """Put a copy under `folder`, beside any other version."""
        path = plugin_folder(folder, self.code) / Path(self.name).name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self.source, encoding="utf-8")


LOADED: dict[str, Plugin] = {}


def plugin_modules(codes: Iterable[str]) -> list[ModuleType]:
    return [sys.modules[_MODULE_PREFIX + code] for code in codes]


def plugin_folder(folder: Path, code: str) -> Path:
    return folder / "plugins" / code


def load_plugin(path: str | Path) -> str:
    """Run a plugin file. Returns the hash of its code, for `ModelConfig(plugins=[...])`."""
    return Plugin.read(path := Path(path).expanduser()).load(path)


def blame_plugin(error: BaseException) -> str | None:
    """The error in one line, with the file and line of the last plugin that it passed through, if it did."""
    for frame, line in reversed([*traceback.walk_tb(error.__traceback__)]):
        if str(frame.f_globals.get("__name__")).startswith(_MODULE_PREFIX):
            kind = "" if isinstance(error, ModelError) else f"{type(error).__name__}: "
            return f"{frame.f_code.co_filename}, line {line}: {kind}{str(error).partition(chr(10))[0]}"
    return blame_plugin(error.__cause__) if error.__cause__ else None


@cache
def _hash_code(source: str, name: str) -> str:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise ModelError(f"{name}, line {getattr(error, 'lineno', 1)}: SyntaxError: {error.args[0]}") from error
    return hashlib.sha256(repr(_normalized_tree(tree)).encode()).hexdigest()[:16]


def _normalized_tree(node: Any) -> Any:
    """The syntax tree without docstrings or empty fields. `ast.dump` would differ between versions of Python."""
    if isinstance(node, list):
        return [_normalized_tree(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    fields = {name: _normalized_tree(value) for name, value in ast.iter_fields(node) if name != "kind"}
    return type(node).__name__, sorted((name, value) for name, value in fields.items() if value not in (None, []))


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
