"""Opening a store. MLflow takes seconds to import, so it is imported here and no earlier."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

from looped_common.errors import UserError
from looped_common.files import atomic_file
from pipeline.tracking.store import EmbeddedStore, Store

if TYPE_CHECKING:
    from mlflow import MlflowClient

    from pipeline.tracking.mirror import Mirror

_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_LOGGING_LEVEL": "CRITICAL",  # its errors reach the user as ours
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # MLflow's own would wait for minutes on a dead server.
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "0",
    # No connection may outlive the lock: NFS shows another host's writes only to a file opened afterwards.
    "MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool",
}


def load_mlflow() -> None:
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    import mlflow  # noqa: F401


@contextmanager
def connect(store: Store) -> Iterator["Mirror"]:
    load_mlflow()
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException
    from sqlalchemy.exc import SQLAlchemyError

    from pipeline.tracking.mirror import Mirror

    try:
        with store.locked() if isinstance(store, EmbeddedStore) else nullcontext():
            if isinstance(store, EmbeddedStore) and not store.exists():
                with atomic_file(store.file) as temporary:  # a migration that is cut short cannot be finished
                    MlflowClient(EmbeddedStore(temporary).uri)
            client = MlflowClient(store.uri)
            yield Mirror(client, _experiment(client, store))
    except (MlflowException, SQLAlchemyError, OSError, ImportError) as error:
        raise UserError(_explain(store, error)) from error


def _experiment(client: "MlflowClient", store: Store) -> str:
    from mlflow.exceptions import MlflowException

    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "looped"
    artifacts = store.artifacts.as_uri() if isinstance(store, EmbeddedStore) else None
    if found := client.get_experiment_by_name(name):
        if found.lifecycle_stage != "active":
            client.restore_experiment(found.experiment_id)
        if artifacts is None or found.tags.get("looped.artifacts", artifacts) == artifacts:
            return found.experiment_id
        # The store was moved or copied, and MLflow cannot change where an experiment keeps its artifacts.
        client.rename_experiment(found.experiment_id, f"{name} before move {found.experiment_id}")
    tags = {"mlflow.experimentKind": "custom_model_development"}  # or the UI opens on traces instead of runs
    try:
        return client.create_experiment(name, artifacts, tags | ({"looped.artifacts": artifacts} if artifacts else {}))
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
        return client.get_experiment_by_name(name).experiment_id


def _explain(store: Store, error: BaseException) -> str:
    while (cause := error.__cause__ or error.__context__) is not None:
        error = cause
    reason = getattr(error, "strerror", None) or " ".join(str(error).split()).replace(store.uri, str(store))[:200]
    if not isinstance(store, EmbeddedStore):
        return f"MLflow at {store} cannot be reached ({reason}); check the server and MLFLOW_TRACKING_URI"
    if isinstance(error, OSError):
        return f"{error.filename or store}: {reason}; mend that, or set MLFLOW_TRACKING_URI"
    return f"{store}: cannot be used ({reason}); if it is damaged, delete it and `looped sync` rebuilds it"
