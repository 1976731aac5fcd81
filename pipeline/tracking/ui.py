"""`looped ui`."""

import http.client
import shlex
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile

from looped_common.errors import UserError
from looped_common.lock import LockHeld, WriterLock
from looped_common.progress import note, warn
from pipeline.tracking.children import start
from pipeline.tracking.follower import INTERVAL_SECONDS, Follower
from pipeline.tracking.sources import ARTIFACTS, find_sources
from pipeline.tracking.store import RUNS, EmbeddedStore, Store, find_store
from pipeline.tracking.syncing import mirror_sources, report

HOST = "127.0.0.1"
_PORTS = range(5000, 5100)


def ui_command(folder: Path) -> str:
    """The shell command that opens the UI on the store which holds `folder`."""
    if folder.resolve().is_relative_to(RUNS.resolve()):
        return "looped ui"
    # Not the store's own folder: that may be the user's home, which is too large to search every half minute.
    return shlex.join(["looped", "ui", str(folder.absolute())])


def serve_ui(folder: Path, port: int | None = None) -> None:
    """Sync `folder`, serve MLflow's UI on this machine, and keep syncing until a signal ends it."""
    store, follower = find_store(folder), Follower(folder)
    if not find_sources(folder) and isinstance(store, EmbeddedStore) and not store.exists():
        raise UserError(f"{folder}: holds no runs; train one, or name the folder that holds them")
    is_server = store.uri.startswith(("http:", "https:", "databricks"))
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        for number in (signal.SIGTERM, signal.SIGHUP):
            stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        if isinstance(store, EmbeddedStore):
            stack.enter_context(_claimed(store))
        port = 0 if is_server else _choose_port(port)
        outcome = follower.catch_up(store) or mirror_sources([], store)
        note(report(outcome, store))
        server = None if is_server else stack.enter_context(_server(store, port))
        address = str(store).rstrip("/") if is_server else f"http://{HOST}:{port}"
        print(
            f"MLflow is at {address}/#/experiments/{outcome.experiment}/runs?workflowType=machine_learning", flush=True
        )
        note(f"Syncing every {INTERVAL_SECONDS:g} s; Ctrl-C stops")
        _keep_syncing(follower, store, server)


@contextmanager
def _claimed(store: EmbeddedStore) -> Iterator[None]:
    """Tells syncs on other hosts to keep off."""
    with ExitStack() as stack:
        with store.locked():
            try:
                stack.enter_context(WriterLock(store.ui_lock(socket.gethostname())))
            except LockHeld as error:
                raise UserError(
                    f"{store}: another `looped ui` on this machine has it open; use or stop that"
                ) from error
        yield


def _choose_port(wanted: int | None) -> int:
    for port in _PORTS if wanted is None else [wanted]:
        with suppress(OSError), socket.create_server((HOST, port)):
            return port
    raise UserError(f"port {wanted or _PORTS[0]} is in use or not allowed; choose another with --port")


@contextmanager
def _server(store: Store, port: int) -> Iterator[subprocess.Popen[bytes]]:
    artifacts = store.artifacts if isinstance(store, EmbeddedStore) else Path(ARTIFACTS).absolute()
    arguments, variables = [str(port), artifacts.as_uri()], {"MLFLOW_TRACKING_URI": store.uri}
    with TemporaryFile() as log, start("server", arguments, variables, stdout=log, stderr=log) as server:
        try:
            while not _answers(port):
                if server.poll() is not None:
                    log.seek(0)
                    last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
                    raise UserError(f"MLflow's server did not start: {last_line}")
                time.sleep(0.2)
            yield server
        finally:
            server.terminate()


def _answers(port: int) -> bool:
    with suppress(OSError, http.client.HTTPException), closing(http.client.HTTPConnection(HOST, port, 5)) as link:
        link.request("GET", "/health")
        return link.getresponse().status == 200
    return False


def _keep_syncing(follower: Follower, store: Store, server: subprocess.Popen[bytes] | None) -> None:
    warned: set[str] = set()
    while True:
        time.sleep(INTERVAL_SECONDS)
        if server and server.poll() is not None:
            raise UserError(f"MLflow's server ended with code {server.returncode}; run `looped ui` again")
        try:
            outcome = follower.catch_up(store)
            problems = set(outcome.skipped.values()) if outcome else set()
        except UserError as error:
            problems = {str(error)}
        for problem in problems - warned:
            warn(problem)
        warned |= problems
