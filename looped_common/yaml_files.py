"""YAML without its surprises.

PyYAML reads `1e-3` as text, `4:00:00` as 14400 and `0x7` as 7, and keeps the last of two equal keys.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import yaml

from looped_common import limits
from looped_common.errors import UserError
from looped_common.files import read_text

_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?(([0-9][0-9_]*\.[0-9_]*|\.[0-9][0-9_]*)([eE][-+]?[0-9]+)?|[0-9][0-9_]*[eE][-+]?[0-9]+)",
    "merge": r"<<",
}


class Spelled:
    """A number that does not print as it was written, so that a folder called 2026_01 or 1.10 can keep its name."""

    spelling: str


class _SpelledInt(Spelled, int):
    pass


class _SpelledFloat(Spelled, float):
    pass


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(f"tag:yaml.org,2002:{tag}", re.compile(f"(?:{pattern})$")) for tag, pattern in _SCALARS.items()]
    }

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}  # each whole node's values and depth, aliases expanded

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        self._depth += 1
        _refuse_beyond(self._depth, limits.CONFIG_DEPTH, "levels of nesting", mark)
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if is_alias:
            if node not in self._extents:
                raise yaml.MarkedYAMLError(problem="an alias stands inside the value that it names", problem_mark=mark)
            return node
        self._measure(node)
        if isinstance(node, yaml.MappingNode):
            _refuse_duplicates((str(key.value), key) for key, _ in node.value)
            _refuse_duplicates(_dotted_keys(node))  # `train.seed` beside `train: {seed: ...}`
        return node

    def _measure(self, node: yaml.Node) -> None:
        children = node.value if isinstance(node, yaml.CollectionNode) else []
        if isinstance(node, yaml.MappingNode):
            children = [part for pair in children for part in pair]
        values = 1 + sum(self._extents[child][0] for child in children)
        depth = 1 + max((self._extents[child][1] for child in children), default=0)
        _refuse_beyond(values, limits.CONFIG_VALUES, "values, with aliases expanded", node.start_mark)
        _refuse_beyond(depth, limits.CONFIG_DEPTH, "levels of nesting", node.start_mark)
        self._extents[node] = values, depth

    def construct_number(self, node: yaml.ScalarNode) -> int | float:
        is_int = node.tag.endswith(":int")
        _refuse_beyond(len(node.value), limits.NUMBER_DIGITS, "digits in a number", node.start_mark)
        number = self.construct_yaml_int(node) if is_int else self.construct_yaml_float(node)
        if str(number) == node.value:
            return number
        spelled = _SpelledInt(number) if is_int else _SpelledFloat(number)
        spelled.spelling = node.value
        return spelled


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)


def _refuse_beyond(count: int, limit: int, what: str, mark: Any) -> None:
    if count > limit:
        raise yaml.MarkedYAMLError(problem=f"is over the limit of {limit:,} {what}", problem_mark=mark)


def _dotted_keys(node: yaml.Node, prefix: str = "") -> Iterator[tuple[str, yaml.Node]]:
    for key, value in node.value:
        if isinstance(value, yaml.MappingNode):
            yield from _dotted_keys(value, f"{prefix}{key.value}.")
        else:
            yield f"{prefix}{key.value}", key


def _refuse_duplicates(keys: Iterator[tuple[str, yaml.Node]]) -> None:
    first_lines: dict[str, int] = {}
    for name, key in keys:
        if name in first_lines:
            problem = f"duplicate key '{name}' (first on line {first_lines[name]}); keep one"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        first_lines[name] = key.start_mark.line + 1


def parse_yaml(text: str, source: str) -> Any:
    try:
        return yaml.load(text, Loader=_Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; indent with spaces, not tabs" if "\\t" in str(error.problem) else ""
        if not hint and "\N{NO-BREAK SPACE}" in text:
            pasted = text.partition("\N{NO-BREAK SPACE}")[0].count("\n") + 1
            hint = f"; line {pasted} has a no-break space, so retype its spaces"
        raise UserError(f"{source}{line}: {error.problem}{hint}") from error
    except yaml.YAMLError as error:
        raise UserError(f"{source}: not valid YAML ({' '.join(str(error).split())})") from error


def read_yaml(path: Path) -> dict[str, Any]:
    if path.is_file():
        limits.check_limit(f"{path}, in bytes", path.stat().st_size, limits.CONFIG_BYTES)
    content = parse_yaml(read_text(path), str(path))
    if not isinstance(content, dict):
        raise UserError(f"{path}: expected lines of the form 'key: value'")
    return content


def blank_keys(path: Path) -> list[str]:
    """The top-level keys of a readable file that have nothing after them, not even `null`."""
    root: Any = yaml.compose(read_text(path), Loader=_Loader)
    return [key.value for key, value in root.value if value.tag.endswith(":null") and not value.value]


class _Dumper(yaml.SafeDumper):
    """Quotes whatever this module's loader, or a stock one, would take for something other than text."""

    yaml_implicit_resolvers = yaml.SafeDumper.yaml_implicit_resolvers | _Loader.yaml_implicit_resolvers


_Dumper.add_representer(_SpelledInt, _Dumper.represent_int)
_Dumper.add_representer(_SpelledFloat, _Dumper.represent_float)


def dump_yaml(content: Any) -> str:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
