"""Typed settings from YAML files, built-in configs and command lines, with errors that name the key."""

import dataclasses
import re
from collections.abc import Container, Iterable, Mapping
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from looped_common import limits
from looped_common.errors import UserError, suggest
from looped_common.yaml_files import Spelled, blank_keys, parse_yaml, read_yaml

Tree = dict[str, Any]
_BY_PATH = ("mix", "questions")  # mappings whose keys are paths, dots and all, so each is one value and no section

# An installed wheel keeps configs/, launch/ and constraints.txt inside this package.
_PACKAGE = Path(__file__).resolve().parent
_ROOT = _PACKAGE / "_bundled" if (_PACKAGE / "_bundled").is_dir() else _PACKAGE.parent
CONFIGS = _ROOT / "configs"
LAUNCH = _ROOT / "launch"
CONSTRAINTS = _ROOT / "constraints.txt"


class Settings(BaseModel):
    """The base of every settings class: frozen, and with no unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @field_validator("*", mode="before")
    @classmethod
    def _before_coercion(cls, value: Any, info: ValidationInfo) -> Any:
        return _as_meant(value, cls.model_fields[str(info.field_name)].annotation, str(info.field_name))


def _as_meant(value: Any, annotation: Any, key: str) -> Any:
    """Keep pydantic from taking true for the number 1, and the text 1.10 for "1.1"."""
    if dataclasses.is_dataclass(annotation) and isinstance(value, Mapping):
        types = {field.name: field.type for field in dataclasses.fields(annotation)}
        return {name: _as_meant(item, types.get(name, Any), f"{key}.{name}") for name, item in value.items()}
    kinds = _leaf_types(annotation)
    if not kinds <= {bool, int, float, str, Path}:
        return value  # any value is allowed, or the value is a section that checks itself
    if isinstance(value, list):
        return [_as_meant(item, annotation, key) for item in value]
    if isinstance(value, Mapping):
        return {name: _as_meant(item, annotation, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, bool):
        if bool not in kinds:
            raise ValueError(f"{key + ': ' if '.' in key else ''}takes a value, not true or false")
    elif isinstance(value, int | float) and kinds <= {str, Path}:
        return value.spelling if isinstance(value, Spelled) else str(value)
    return value


def _leaf_types(annotation: Any) -> set[Any]:
    """The types of the single values that `annotation` accepts, alone or in a list or mapping."""
    origin, members = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return {type(member) for member in members}
    members = members[:1] if origin is Annotated else members[1:] if origin is dict else members
    return (set().union(*map(_leaf_types, members)) if members else {annotation}) - {type(None), Ellipsis}


SettingsT = TypeVar("SettingsT", bound=Settings)


def find_config(name: str | Path, *, beside: Path | None = None, built_in: Path = CONFIGS) -> Path:
    """The file that `name` means: a path (relative to the file `beside`, if given), else a built-in config.

    A built-in one may be named without its folder where that is unambiguous: `history` for `studies/history`.
    """
    local = (beside.parent if beside else Path()) / Path(name).expanduser()
    for candidate in (local, Path(f"{local}.yaml"), built_in / name, built_in / f"{name}.yaml"):
        if candidate.is_file() and not (beside and candidate.samefile(beside)):
            return candidate
    known = {path.relative_to(built_in).with_suffix("").as_posix(): path for path in built_in.rglob("*.yaml")}
    matches = sorted(other for other, path in known.items() if path.stem == str(name))
    if len(matches) == 1:
        return known[matches[0]]
    origin = f"{beside}: " if beside else ""
    if matches:
        raise UserError(f"{origin}'{name}' names several built-in configs; choose from {', '.join(matches)}")
    raise UserError(f"{origin}'{name}' is neither a file nor a built-in config; {suggest(str(name), known)}")


def read_tree(path: Path) -> Tree:
    return reduce(merge, read_layers(path), {})


def read_layers(path: Path, _children: tuple[Path, ...] = ()) -> list[Tree]:
    """The configs that a YAML file `extends`, the most basic first, and then its own content."""
    if path.resolve() in _children:
        raise UserError(f"{path}: 'extends' leads back to this file")
    limits.check_limit(f"{path}, in files that 'extends' leads through", len(_children), limits.CONFIG_DEPTH)
    tree = _with_plugins_beside(read_yaml(path), path.parent)
    parent = tree.pop("extends", None)
    if parent is None:
        return [tree]
    if isinstance(parent, list | dict):
        raise UserError(f"{path}: 'extends' takes one file or built-in config, not {parent!r}")
    layers = read_layers(find_config(str(parent), beside=path), (*_children, path.resolve()))
    inherited: Tree = reduce(merge, layers, {})
    for key in blank_keys(path):
        if isinstance(inherited.get(key), Mapping):
            del tree[key]  # a section whose lines are all commented out changes nothing
    return [*layers, tree]


def _with_plugins_beside(tree: Any, folder: Path, is_plugin: bool = False) -> Any:
    """Resolve plugin paths, at any depth of `tree`, relative to the folder of the file that lists them."""
    if isinstance(tree, dict):
        return {key: _with_plugins_beside(value, folder, key == "plugins") for key, value in tree.items()}
    if isinstance(tree, list):
        return [_with_plugins_beside(value, folder, is_plugin) for value in tree]
    is_file = is_plugin and isinstance(tree, str) and tree.endswith(".py")
    return str(folder / Path(tree).expanduser()) if is_file else tree


def merge(base: Mapping[str, Any], changes: Mapping[str, Any], _depth: int = 1) -> Tree:
    """`base` with `changes` laid over it. A dotted key reaches into a section."""
    merged = dict(base)
    for dotted, value in changes.items():
        key, _, rest = str(dotted).partition(".")
        limits.check_limit(f"{key}, in levels of nesting", _depth, limits.CONFIG_DEPTH)
        change = {rest: value} if rest else value
        if key in _BY_PATH and rest:
            change = {**(merged.get(key) or {}), **change}
        elif isinstance(change, Mapping) and key not in _BY_PATH:
            change = merge(merged[key] if isinstance(merged.get(key), Mapping) else {}, change, _depth + 1)
        merged[key] = change
    return merged


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Tree:
    """The leaves of `tree` under dotted keys."""
    flat: Tree = {}
    for key, value in tree.items():
        is_section = isinstance(value, Mapping) and str(key).rpartition(".")[2] not in _BY_PATH
        flat |= flatten(value, f"{prefix}{key}.") if is_section else {f"{prefix}{key}": value}
    return flat


def parse_overrides(overrides: Iterable[str]) -> Tree:
    parsed: Tree = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise UserError(f"'{override}' is not an override; write key=value, such as train.seed=1")
        parsed.pop(key, None)  # the last override wins, even over a whole section given in between
        parsed[key] = _parse_value(text, override if len(override) < 100 else key)
    return parsed


def _parse_value(text: str, source: str) -> Any:
    if text.startswith(("[", "{", '"', "'")):
        return parse_yaml(text, source)
    # A path may hold '#' or ': ', which YAML would take for a comment or a mapping.
    is_word = all(character.isalnum() or character in "+-._~" for character in text)
    return parse_yaml(text, source) if is_word and text.strip("-.") else text


def validate(kind: type[SettingsT], tree: Mapping[str, Any], source: str) -> SettingsT:
    try:
        return kind.model_validate(tree)
    except ValidationError as error:
        # A misspelt key also makes the right one missing, so report the misspelling first.
        problem = min(error.errors(), key=lambda found: found["type"] not in _UNKNOWN_KEY)
        raise UserError(f"{source}: {_describe(kind, tree, problem)}") from error


_UNKNOWN_KEY = ("extra_forbidden", "unexpected_keyword_argument")


def _describe(kind: type, tree: Mapping[str, Any], problem: Mapping[str, Any]) -> str:
    key = _key_at(tree, problem["loc"])
    if problem["type"] in _UNKNOWN_KEY:
        return f"unknown key '{key}'; {_suggest_key(key, list(_keys(kind)))}"
    if problem["type"] == "missing":
        return f"{key} is missing; add it"
    if problem["type"] == "value_error":
        message = str(problem["ctx"]["error"])
        return message if not key or message.startswith((f"{key}.", "unknown key")) else f"{key}: {message}"
    if problem["type"] in ("model_type", "dataclass_type"):
        return f"{key} is a section and takes keys of its own, not {problem['input']!r}"
    return f"{key}: {problem['msg'][0].lower()}{problem['msg'][1:]}, not {problem['input']!r}"


def _key_at(tree: Any, location: Iterable[str | int]) -> str:
    """pydantic's `location` as a dotted key, less the names that it gives to the members of a union."""
    parts = []
    for part in location:
        if isinstance(tree, Mapping):
            tree = tree.get(part, {})
        elif isinstance(tree, list | tuple) and isinstance(part, int) and part < len(tree):
            tree = tree[part]
        else:
            continue
        parts.append(str(part))
    return ".".join(parts)


def _suggest_key(key: str, known: list[str]) -> str:
    section, _, name = key.rpartition(".")
    for other in known:
        if other.rpartition(".")[2] == name:
            return f"did you mean '{other}'?"
    siblings = [other.rpartition(".")[2] for other in known if other.rpartition(".")[0] == section]
    return suggest(name, siblings or known)


def _keys(kind: Any, prefix: str = "") -> Iterable[str]:
    """Every dotted key that a settings class or a dataclass accepts."""
    fields: dict[str, Any]
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        fields = {name: field.annotation for name, field in kind.model_fields.items()}
    elif dataclasses.is_dataclass(kind):
        fields = {field.name: field.type for field in dataclasses.fields(kind)}
    else:
        fields = {}
        for member in get_args(kind):
            yield from _keys(member, prefix)
    for name, annotation in fields.items():
        yield prefix + name
        yield from _keys(annotation, f"{prefix}{name}.")


def parse_numbers(text: str, option: str = "", lowest: int = 0, highest: int = 99_999) -> list[int]:
    """`1-4,7` as whole numbers, in the order given."""
    numbers: list[int] = []
    prefix = option and f"{option}: "
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:[-–]\s*([0-9]{1,9})\s*)?", part)
        if not match:
            raise UserError(f"{prefix}'{text}' is not a list of numbers and ranges, such as 1-7,14,21")
        first, last = int(match[1]), int(match[2] or match[1])
        if first > last:
            raise UserError(f"{prefix}the range {first}-{last} runs backwards; write {last}-{first}")
        if first < lowest or last > highest:
            raise UserError(f"{prefix}must be from {lowest} to {highest}, not {first if first < lowest else last}")
        numbers += range(first, last + 1)
        limits.check_limit(f"{prefix}the count of numbers", len(numbers), limits.NUMBERS_IN_A_LIST)
    return numbers


def as_options(settings: Settings, positional: Container[str] = ()) -> list[str]:
    """`--key=value`, or `--key` for a switch, for each setting that is not at its default."""
    return [
        f"--{key.replace('_', '-')}" + ("" if value is True else f"={as_text(value)}")
        for key, value in settings.model_dump(exclude_defaults=True).items()
        if key not in positional
    ]


def as_text(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple | range) else str(value)
