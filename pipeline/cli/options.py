"""From what was typed to settings, with errors that name the option."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from looped_common.errors import UserError

if TYPE_CHECKING:
    from looped_common.settings import SettingsT


def from_options(kind: "type[SettingsT]", options: Mapping[str, Any]) -> "SettingsT":
    """The settings among `options`. One that is None keeps its default."""
    from looped_common.settings import validate

    given = {key: value for key, value in options.items() if key in kind.model_fields and value is not None}
    try:
        return validate(kind, given, "")
    except UserError as error:
        message = re.sub(r"^: (\w+)[.\d]*:", lambda key: f"--{key[1].replace('_', '-')}:", str(error))
        raise UserError(message.removeprefix(": ")) from error
