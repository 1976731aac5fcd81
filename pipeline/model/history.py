"""A released path."""

from .conditioning import HistoryScheme
from .registry import HISTORY

__all__ = ["HISTORY", "HistoryScheme"]
