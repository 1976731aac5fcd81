"""Settings as a command line, for handing a request on to other processes."""

from collections.abc import Container
from typing import Any

from looped_common.settings import Settings


def as_options(settings: Settings, positional: Container[str] = ()) -> list[str]:
    """`--key=value` for each setting that is not at its default."""
    changed = settings.model_dump(exclude_defaults=True).items()
    return [f"--{key.replace('_', '-')}={as_text(value)}" for key, value in changed if key not in positional]


def as_text(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple | range) else str(value)
