import errno
import json
import os
import queue
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from looped_common import lock
from looped_common.lock import LockHeld, WriterLock, is_held

HOLD = "import pathlib, sys; from looped_common.lock import WriterLock\n"
HOLD += "with WriterLock(pathlib.Path(sys.argv[1])): print(flush=True); input()"


def test_a_live_holder_blocks_and_a_killed_one_does_not(tmp_path):
    path, pipes = tmp_path / "lock", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD, path], **pipes) as holder:
        holder.stdout.readline()
        assert is_held(path)
        with pytest.raises(LockHeld, match=f"process {holder.pid}"), WriterLock(path):
            pass
        holder.kill()
    assert not is_held(path)
    with WriterLock(path):
        assert is_held(path)


def test_a_holder_on_another_node_counts_only_while_it_beats(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.3)
    path, died = tmp_path / "lock", threading.Event()
    path.write_text(json.dumps({"host": "another-node", "pid": 1}))

    def beat():
        while not died.wait(0.02):
            os.utime(path)

    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    with pytest.raises(LockHeld, match="another-node"), WriterLock(path):
        pass
    died.set()
    heart.join()
    with WriterLock(path):
        assert json.loads(path.read_text())["pid"] == os.getpid()


@pytest.mark.parametrize("has_flock", [True, False], ids=["node-local flock", "no locks"])
def test_of_nodes_that_start_at_once_one_wins(tmp_path, monkeypatch, has_flock):
    def flock(*_):
        if not has_flock:
            raise OSError(errno.ENOLCK, "No locks available")

    def slowly(path):
        found = read_holder(path)
        time.sleep(0.02)
        return found

    def node():
        start.wait()
        try:
            with WriterLock(tmp_path / "lock"):
                outcomes.append("won")
                end.wait()
        except LockHeld:
            outcomes.append("lost")
            end.wait()

    read_holder, outcomes, start, end = lock._read_holder, [], threading.Barrier(3), threading.Barrier(3, timeout=60)
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.3)
    monkeypatch.setattr(lock, "_read_holder", slowly)
    monkeypatch.setattr("fcntl.flock", flock)
    monkeypatch.setattr(lock, "socket", SimpleNamespace(gethostname=lambda: threading.current_thread().name))
    with ThreadPoolExecutor(3) as pool:
        for future in [pool.submit(node) for _ in range(3)]:
            future.result()
    assert sorted(outcomes) == ["lost", "lost", "won"]


def test_a_waiter_names_the_holder_and_outlasts_the_folder(tmp_path, monkeypatch):
    path, notes = tmp_path / "work" / "lock", queue.Queue()
    monkeypatch.setattr(lock, "note", notes.put)

    def wait():
        with WriterLock(path, wait=True):
            return is_held(path)

    with ThreadPoolExecutor(1) as pool:
        with WriterLock(path):
            waiter = pool.submit(wait)
            assert f"process {os.getpid()}" in notes.get()
            shutil.rmtree(path.parent, ignore_errors=True)
        assert waiter.result()
