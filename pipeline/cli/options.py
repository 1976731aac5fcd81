"""From what was typed to settings, with errors that name the option."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from looped_common.errors import UserError

if TYPE_CHECKING:
    from looped_common.settings import SettingsT


def parse_numbers(text: str, option: str) -> list[int]:
    """`1-4,7` as whole numbers, in the order given."""
    numbers: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,5})\s*(?:[-–]\s*([0-9]{1,5})\s*)?", part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise UserError(f"{option}: '{text}' is malformed; write numbers and rising ranges, such as 1-4,7")
        numbers += range(int(match[1]), int(match[2] or match[1]) + 1)
    return numbers


def from_options(kind: "type[SettingsT]", options: Mapping[str, Any]) -> "SettingsT":
    """The settings among `options`. One that is None keeps its default."""
    from looped_common.settings import validate

    given = {key: value for key, value in options.items() if key in kind.model_fields and value is not None}
    try:
        return validate(kind, given, "")
    except UserError as error:
        message = re.sub(r"^: (\w+)[.\d]*:", lambda key: f"--{key[1].replace('_', '-')}:", str(error))
        raise UserError(message.removeprefix(": ")) from error
