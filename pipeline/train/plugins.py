"""Loading what a `plugins` key lists."""

import ast
import importlib.util
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from data_prep import generators
from looped_common.errors import UserError
from looped_common.settings import Tree
from pipeline.model.registry import REGISTRIES, PartT, Plugin, Registry


class _Generators(Registry):
    """Passes each generator on to `data_prep`, which knows nothing of plugins."""

    def add(self, name: str, yields: bool = False) -> Callable[[PartT], PartT]:
        register = super().add(name, yields)

        def share(generator: Any) -> Any:
            generators.GENERATORS[name] = register(generator)
            owners = (code for code, parts in self._by_plugin.items() if parts.get(name) is generator)
            generator.plugin_code = next(owners, None)  # a data folder records it
            return generator

        return share


GENERATORS = _Generators("generator.name", generators.DataGenerator)
GENERATORS.update(generators.GENERATORS)


def load_plugins(entries: Any, source: str) -> list[Plugin]:
    """Run what a `plugins` key lists: files, importable modules, or the text that a run's own config holds."""
    plugins: list[Plugin] = []
    for entry in [] if entries is None else entries if isinstance(entries, list) else [entries]:
        if isinstance(entry, dict) and set(entry) == {"name", "source"}:
            plugins.append(Plugin(str(entry["name"]), str(entry["source"])))
            plugins[-1].load()
        else:
            plugins.append(Plugin.read(path := _plugin_file(str(entry), source)))
            plugins[-1].load(path)
    _refuse_name_clashes(plugins, source)
    for plugin in plugins:
        generators.GENERATORS.update(GENERATORS.added_by(plugin.code))  # another version may have been loaded since
    return plugins


def with_loaded_plugins(recipe: Tree, source: str) -> Tree:
    """A data recipe that holds its plugins' text, as a job on another node needs it."""
    return recipe | {"plugins": [asdict(plugin) for plugin in load_plugins(recipe.get("plugins"), source)]}


def _plugin_file(entry: str, source: str) -> Path:
    if entry.endswith(".py"):
        return Path(entry).expanduser()
    try:
        spec = importlib.util.find_spec(entry)
    except (ImportError, ValueError):
        spec = None
    if spec is None or not str(spec.origin).endswith(".py"):
        raise UserError(f"{source}: plugins: '{entry}' is neither a .py file nor a module that can be imported")
    return Path(str(spec.origin))


def _refuse_name_clashes(plugins: Sequence[Plugin], source: str) -> None:
    for registry in REGISTRIES:
        owners: dict[str, Plugin] = {}
        for plugin in plugins:
            for name in registry.added_by(plugin.code):
                if (first := owners.setdefault(name, plugin)).code != plugin.code:
                    raise UserError(
                        f"{source}: {first.name} and {plugin.name} both add '{name}' to {registry.key}; list one"
                    )


def uncarried_imports(plugin: Plugin) -> list[str]:
    """The files that a plugin imports which are neither installed libraries nor Looped, and so may change unnoticed."""
    names: set[str] = set()
    for node in ast.walk(ast.parse(plugin.source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [node.module or ""] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
            names |= {module.partition(".")[0] for module in modules}
    ours = {"", "pipeline", "data_prep", "looped_common", *sys.stdlib_module_names}
    origins = [spec.origin for name in sorted(names - ours) if (spec := importlib.util.find_spec(name))]
    return [origin for origin in origins if origin and not {"site-packages", "dist-packages"} & {*Path(origin).parts}]
