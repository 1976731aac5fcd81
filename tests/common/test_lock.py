import json
import os
import subprocess
import sys
import threading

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
