"""A released path."""

from pipeline.report import write_report

__all__ = ["write_report"]
