"""A released path."""

from .conditioning import InitialScheme
from .registry import INITIAL

__all__ = ["INITIAL", "InitialScheme"]
