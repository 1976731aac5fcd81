"""MLflow as a mirror of the run folders. Only this package imports it, and only once a store is opened."""

from pipeline.tracking.syncing import mirroring, mirroring_study, sync, try_sync
from pipeline.tracking.ui import serve_ui, ui_command

__all__ = ["mirroring", "mirroring_study", "serve_ui", "sync", "try_sync", "ui_command"]
