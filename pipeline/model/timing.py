"""A released path."""

from .conditioning import Gates, TimeScheme
from .registry import TIME

__all__ = ["TIME", "Gates", "TimeScheme"]
