"""A study's results as one page, with figures and tables for a paper. It is made from files alone."""

from pipeline.report.page import read_answers, summary_table, write_report

__all__ = ["read_answers", "summary_table", "write_report"]
