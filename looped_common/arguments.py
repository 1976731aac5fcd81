"""Between settings and command lines."""

import re
from collections.abc import Container
from typing import TYPE_CHECKING, Any

from looped_common.errors import UserError

if TYPE_CHECKING:
    from looped_common.settings import Settings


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
    return numbers


def as_options(settings: "Settings", positional: Container[str] = ()) -> list[str]:
    """`--key=value` for each setting that is not at its default."""
    changed = settings.model_dump(exclude_defaults=True).items()
    return [f"--{key.replace('_', '-')}={as_text(value)}" for key, value in changed if key not in positional]


def as_text(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple | range) else str(value)
