"""A released path."""

from pipeline.runs.study_folder import StudyFolder

__all__ = ["StudyFolder"]
