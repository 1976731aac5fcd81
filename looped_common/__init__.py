"""Errors, files, settings and progress, shared by `data_prep` and `pipeline`. Private, and free of torch."""
