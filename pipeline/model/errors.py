"""The model package's own error, since it may import nothing from the rest of the project."""

import copy
import difflib
from collections.abc import Collection, Iterable, Mapping
from typing import Any


class ModelError(ValueError):
    """A bad model config, model folder or argument. The message is one line meant for the user."""


class ChangedCode(ModelError):
    """Today's code computes something else than the code that made a model."""


def check_choice(key: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        nearest = difflib.get_close_matches(str(value).lower(), choices, n=1)
        hint = f" (did you mean '{nearest[0]}'?)" if nearest else ""
        raise ModelError(f"{key}: {value!r} is unknown{hint}; choose from {', '.join(choices)}")


def check_known(section: str, keys: Iterable[object], known: Collection[str]) -> None:
    for key in (key for key in keys if key not in known):
        nearest = difflib.get_close_matches(str(key), known, n=1)
        hint = f"did you mean '{nearest[0]}'?" if nearest else f"choose from {', '.join(known)}"
        raise ModelError(f"unknown key '{section}.{key}'; {hint}")


def with_defaults(section: str, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """`given` over `defaults`. Each value must be of its default's type, unless that is None."""
    for key, default in defaults.items():
        kinds = (int, float) if type(default) is float else (type(default),)
        if key in given and default is not None and type(given[key]) not in kinds:
            raise ModelError(f"{section}.{key}: takes a value like {default!r}, not {given[key]!r}")
    as_floats = {key: float(given[key]) for key in given if type(defaults.get(key)) is float}  # so that 0 is 0.0
    return {**copy.deepcopy(dict(defaults)), **given, **as_floats}
