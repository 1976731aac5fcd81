"""Describes the public surface of whichever Looped is imported, without naming anything internal."""

import inspect
import json
import pkgutil
import re
from dataclasses import fields, is_dataclass
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import typer
from pydantic import BaseModel

import pipeline
from pipeline.cli.main import main
from tests.release.many_configs import SOURCE

REQUIRED = "<required>"


def plain(value):
    return json.loads(json.dumps(value, default=lambda each: "<function>" if callable(each) else str(each)))


def commands():
    """{command: {flag, or an argument's position: what it takes}}."""
    with patch.object(typer.Typer, "__call__", autospec=True) as call:
        main()
    found, groups = {}, [("looped", typer.main.get_command(call.call_args.args[0]))]
    for name, command in groups:
        groups += [(f"{name} {word}", each) for word, each in getattr(command, "commands", {}).items()]
        found[name] = {}
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        for each in command.params:
            takes = (
                "nothing" if getattr(each, "is_flag", False) else "many" if each.multiple or each.nargs < 0 else "one"
            )
            spellings = [f"#{arguments.index(each) + 1}"] if each in arguments else each.opts + each.secondary_opts
            for spelling in spellings:
                found[name][spelling] = {"takes": takes, "default": REQUIRED if each.required else plain(each.default)}
    return found


def keys(kind):
    """A settings class's dotted keys, with their defaults."""
    found = {}
    for name, field in kind.model_fields.items():
        if inspect.isclass(field.annotation) and issubclass(field.annotation, BaseModel):
            found |= {f"{name}.{key}": default for key, default in keys(field.annotation).items()}
        else:
            found[name] = REQUIRED if field.is_required() else plain(field.get_default(call_default_factory=True))
    return found


def settings_like(expected):
    """The keys of the settings class that has the most of `expected`, wherever it lives and whatever its name."""
    for module in pkgutil.walk_packages(pipeline.__path__, "pipeline."):
        source = Path(module.module_finder.find_spec(module.name).origin).read_text()
        # Importing every module would take as long as all the other tests here.
        if re.search(r"^class \w+\(\w*(Settings|BaseModel)\)", source, re.MULTILINE):
            import_module(module.name)
    kinds = [BaseModel]
    for kind in kinds:
        kinds += kind.__subclasses__()
    ours = [keys(kind) for kind in kinds if kind.__module__.startswith(("pipeline.", "data_prep."))]
    return max(ours, key=lambda found: (len(found.keys() & expected.keys()), -len(found)))


def make_targets():
    return re.findall(r"^([a-z][a-z-]*):(?!=)", (SOURCE / "Makefile").read_text(), re.MULTILINE)


def make_variables():
    text = (SOURCE / "Makefile").read_text()
    used = dict.fromkeys(re.findall(r"\$[$(]{?([A-Z]+)\b", text), "")
    return used | dict(re.findall(r"^([A-Z]+) \?= (.*)", text, re.MULTILINE))


def launch_variables():
    return dict(re.findall(r"\$\{([A-Z_]+):-(\$\{.*?\}|.*?)\}", (SOURCE / "launch/accelerate.sh").read_text()))


def parameters(function):
    """[name, kind, default] for each."""
    return [
        [each.name, each.kind.name, REQUIRED if each.default is each.empty else plain(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def attributes(kind):
    own = [field.name for field in fields(kind)] if is_dataclass(kind) else getattr(kind, "model_fields", ())
    return {*own, *dir(kind)}
