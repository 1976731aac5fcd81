"""The names that a config key accepts, and the parts that they stand for."""

from collections.abc import Callable
from typing import Any, TypeVar

PartT = TypeVar("PartT", bound=type)


class Registry(dict[str, Any]):
    def add(self, name: str) -> Callable[[PartT], PartT]:
        def register(part: PartT) -> PartT:
            if name == "none" or name in self:
                raise ValueError(f"the name '{name}' is taken")
            self[name] = part
            return part

        return register

    def build(self, name: str, config: object) -> Any:
        return None if name == "none" else self[name](config)


INITIAL, HISTORY, TIME, VARIANTS = Registry(), Registry(), Registry(), Registry()
