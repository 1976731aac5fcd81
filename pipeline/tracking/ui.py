"""`looped ui`: MLflow's own server, in this process, beside a sync that keeps going."""

import io
import os
import secrets
import shlex
import signal
import socket
import stat
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Thread
from typing import Any
from urllib.parse import quote, urlencode

from looped_common.errors import UserError
from looped_common.lock import LockHeld, WriterLock
from looped_common.progress import note, warn
from pipeline.runtime.finder import ARTIFACTS, MARKS, find_folders, find_studies, kind_of
from pipeline.tracking.entries import reading, safe_name, study_id
from pipeline.tracking.store import RUNS, EmbeddedStore, Store, find_store
from pipeline.tracking.syncing import INTERVAL_SECONDS, Follower

_HOST, _PORTS = "127.0.0.1", range(5000, 5100)
# Requests that the page makes on loading. Empty answers keep errors out of the browser's console.
_EMPTY_ANSWERS: dict[str, dict[str, Any]] = {
    "/ajax-api/3.0/mlflow/assistant/config": {"providers": {}, "projects": {}},
    "/ajax-api/3.0/mlflow/assistant/providers": {"providers": [], "resolved": None, "gateway_vendor_options": {}},
    "/ajax-api/2.0/mlflow/users/current": {},
}
# Put first in the page: without it, a new browser gets the GenAI mode, the assistant's panel and the home page.
_WELCOME = """<head><script>
localStorage["mlflow.workflowType_v1"] ??= '"machine_learning"';
localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] = "true";
location.hash ||= "{view}";
</script><style>[data-assistant-ui] {{ display: none !important }}</style>"""


def ui_command(folder: Path) -> str:
    """The shell command that opens the UI on `folder`."""
    if folder.resolve().is_relative_to(RUNS.resolve()):
        inside = RUNS / folder.resolve().relative_to(RUNS.resolve())
        return shlex.join(["looped", "ui", str(inside)]) if kind_of(folder) == "study" else "looped ui"
    # Avoid the store's own folder: it may be the user's home, which is too large to search every half minute.
    return shlex.join(["looped", "ui", str(folder.absolute())])


def serve_ui(folder: Path, port: int | None = None) -> None:
    """Sync `folder`, serve MLflow's UI on this machine, and keep syncing until a signal ends it."""
    store = find_store(folder)
    if not any(find_folders(folder)) and isinstance(store, EmbeddedStore) and not store.exists():
        raise UserError(f"{folder}: holds no runs; train one, or name the folder that holds them")
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        for number in (signal.SIGTERM, signal.SIGHUP):
            stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        if isinstance(store, EmbeddedStore):
            with store.locked():
                try:  # this tells syncs on other hosts to keep off
                    stack.enter_context(WriterLock(store.ui_lock(socket.gethostname())))
                except LockHeld as error:
                    raise UserError(f"{store}: another `looped ui` here has it open; use or stop that") from error
        listener = (
            None if store.uri.startswith(("http:", "https:", "databricks")) else stack.enter_context(_listen(port))
        )
        follower, warned = Follower(folder, store), set[str]()
        problems = follower.catch_up()
        note(follower.summary)
        title, view = _first_view(folder, follower.experiment)
        address = f"{str(store).rstrip('/')}/{view}"
        if listener:
            token = secrets.token_hex(24)
            _keep_output_private()
            stack.enter_context(_serving(store, listener, view, token))
            address = f"http://{_HOST}:{listener.getsockname()[1]}/?token={token}"
        print(f"MLflow shows {title} at {address}", flush=True)
        note(f"Syncing every {INTERVAL_SECONDS:g} s; Ctrl-C stops")
        while True:
            for problem in set(problems) - warned:
                warn(problem)
            warned.update(problems)
            time.sleep(INTERVAL_SECONDS)
            try:
                problems = follower.catch_up()
            except UserError as error:
                problems = [str(error)]


def _keep_output_private() -> None:
    """The token is about to be printed, and `looped ui > log` makes a file that others can read."""
    with suppress(io.UnsupportedOperation):  # in a notebook, standard output is no file
        if stat.S_ISREG(mode := os.fstat(sys.stdout.fileno()).st_mode):
            os.fchmod(sys.stdout.fileno(), mode & stat.S_IRWXU)


def _first_view(folder: Path, experiment: str) -> tuple[str, str]:
    """A title and an address for the runs of the study that was launched last, or else for all runs."""
    title, query = "all runs", {"workflowType": "machine_learning"}
    with suppress(UserError), reading(folder):
        if studies := find_studies(folder):
            study = max(studies, key=lambda each: (each.path / MARKS["study"]).stat().st_mtime)
            title = f"the study {study.name}"
            query["searchFilter"] = f"tags.`study_id.{safe_name(study.name)}` = '{study_id(study.path)}'"
            # In any order but the default, the runs are not folded away under their parent.
            query |= {"orderByKey": "tags.`mlflow.runName`", "orderByAsc": "true"}
    return title, f"#/experiments/{experiment}/runs?{urlencode(query, quote_via=quote)}"


def _listen(wanted: int | None) -> socket.socket:
    for port in _PORTS if wanted is None else [wanted]:
        with suppress(OSError):
            return socket.create_server((_HOST, port))
    raise UserError(f"port {wanted or _PORTS[0]} is in use or not allowed; choose another with --port")


@contextmanager
def _serving(store: Store, listener: socket.socket, view: str, token: str) -> Iterator[None]:
    """`mlflow server` has no switch for its assistant, which runs shell commands for whoever reaches the port."""
    artifacts = store.artifacts if isinstance(store, EmbeddedStore) else Path(ARTIFACTS).absolute()
    os.environ |= {
        # As `mlflow server` tells its workers.
        "_MLFLOW_SERVER_FILE_STORE": store.uri,
        "_MLFLOW_SERVER_ARTIFACT_ROOT": artifacts.as_uri(),
        "_MLFLOW_SGI_NAME": "uvicorn",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_ENABLE_AI_GATEWAY": "false",
        "MLFLOW_MODEL_CATALOG_URI": "",  # otherwise MLflow fetches price lists
    }
    with warnings.catch_warnings(action="ignore"):  # warnings from libraries that MLflow uses
        import uvicorn
        from mlflow.server import app as pages
        from mlflow.server.fastapi_app import app
        from starlette.responses import HTMLResponse, JSONResponse

        from pipeline.tracking.login import behind_token

    index = Path(pages.static_folder, "index.html").read_text().replace("<head>", _WELCOME.format(view=view), 1)
    answers = {"/": HTMLResponse(index)} | {path: JSONResponse(answer) for path, answer in _EMPTY_ANSWERS.items()}
    refusal = JSONResponse({"detail": "`looped ui` turns the assistant off"}, status_code=403)

    async def handle(scope: Any, receive: Any, send: Any) -> None:
        path = scope.get("path", "")
        fixed = answers.get(path) if scope.get("method") == "GET" else None
        await (fixed or (refusal if "/mlflow/assistant" in path else app))(scope, receive, send)

    server = uvicorn.Server(
        uvicorn.Config(behind_token(handle, token), log_level="warning", timeout_graceful_shutdown=2)
    )
    thread = Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
