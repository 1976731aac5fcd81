"""The model package's own error, since it may import nothing from the rest of the project."""

import difflib
from collections.abc import Collection


class ModelError(ValueError):
    """A bad model config, model folder or argument. The message is one line meant for the user."""


class ChangedCode(ModelError):
    """Today's code computes something else than the code that made a model."""


def check_choice(key: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        nearest = difflib.get_close_matches(str(value).lower(), choices, n=1)
        hint = f" (did you mean '{nearest[0]}'?)" if nearest else ""
        raise ModelError(f"{key}: {value!r} is unknown{hint}; choose from {', '.join(choices)}")
