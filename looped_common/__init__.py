"""Errors, files, settings and progress, shared by `data_prep` and `pipeline`. Private, and free of torch."""

__version__ = "0.3.0"
