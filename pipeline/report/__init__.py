"""A study's results as one page, with figures and tables for a paper. It is made from files alone."""

from pipeline.report.terminal import summary_table
from pipeline.report.writing import write_report

__all__ = ["summary_table", "write_report"]
