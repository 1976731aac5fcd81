"""A study's runs side by side: handing them to workers, showing them in one display, and stopping them."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from queue import SimpleQueue
from typing import Self

from rich import progress as bars
from rich.console import Console
from rich.table import Column

from looped_common.files import NFS_DELAY, is_visible
from looped_common.progress import INTERVAL, note
from looped_common.tables import one_line
from pipeline.execute.launch import STOP_SIGNALS
from pipeline.runtime.provenance import with_our_code
from pipeline.runtime.scores import RECORD
from pipeline.study import worker
from pipeline.study.pending import RunWork
from pipeline.study.sharing import Sharing

_PROGRESS = re.compile(r"[\w ]+ ([\d,]+)/([\d,]+)(  .*)?")
_GRACE_SECONDS = 2
_SIGNAL = -1  # in place of a slot


class Workers:
    def __init__(self, sharing: Sharing) -> None:
        self.sharing = sharing
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._lines: SimpleQueue[tuple[int, str | None]] = SimpleQueue()  # None once a worker has ended
        self._is_stopping = False

    def close(self) -> None:
        """A worker ends with its input, and its processes end with it."""
        for process in self._processes.values():
            with suppress(OSError):
                process.stdin.close()  # type: ignore[union-attr]
        while self._processes:
            _, process = self._processes.popitem()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS if self.sharing.nodes > 1 else 0)
            process.kill()
            process.wait()

    def run(self, runs: Sequence[RunWork]) -> Iterator[RunWork]:
        """Do the runs in order, and yield each as it ends. Its `member` then has any error."""
        waiting, busy = list(runs), dict[int, RunWork]()
        if len(runs) > 1 < self.sharing.jobs:
            note(str(self.sharing))
        with _Display(len(runs), self.sharing.jobs) as display, self._stopping_on_signals():
            while busy or (waiting and not self._is_stopping):
                for slot in sorted({*range(self.sharing.jobs)} - busy.keys()):
                    # Two arms' trials may be one run, which the second then finds done.
                    free = (each for each in waiting if each.run not in [other.run for other in busy.values()])
                    if not self._is_stopping and (run_work := next(free, None)):
                        waiting.remove(run_work)
                        busy[slot] = run_work
                        display.begin(slot, run_work.member.label)
                        self._send(
                            slot, worker.encode((run_work.member, run_work.config.model_dump(), run_work.requests))
                        )
                slot, line = self._lines.get()
                if slot == _SIGNAL:  # here and not in the handler, which may run between a worker's start and its order
                    for each in busy:
                        self._send(each, worker.STOP)
                if line is None:
                    ended = self._processes.pop(slot).wait()
                    line = worker.RESULT + json.dumps({"error": f"its worker ended with code {ended}; see above"})
                text, _, result = line.partition(worker.RESULT)
                display.show(slot, text)
                if result and slot in busy:
                    display.end(slot)
                    yield self._record(busy.pop(slot), json.loads(result))
        if self._is_stopping:
            raise KeyboardInterrupt

    def _record(self, run_work: RunWork, result: dict) -> RunWork:
        self._is_stopping |= result.pop("is_stopped", False)
        run_work.member = replace(run_work.member, **result)
        if self.sharing.nodes > 1 and result and not result["error"] and run_work.requests:
            is_visible(run_work.member.evaluation / RECORD, NFS_DELAY)  # another node has just written it
        return run_work

    def _send(self, slot: int, line: bytes) -> None:
        process = self._processes.get(slot) or self._start(slot)
        with suppress(OSError, ValueError):  # a worker that has ended is noticed by its output
            os.write(process.stdin.fileno(), line)  # type: ignore[union-attr]

    def _start(self, slot: int) -> subprocess.Popen[bytes]:
        sharing = self.sharing
        place, node = divmod(slot, sharing.nodes)
        command = [
            sys.executable,
            "-P",
            "-u",
            "-m",
            worker.__name__,
            *map(str, (place, sharing.nproc, sharing.threads, sharing.gpus)),
        ]
        if sharing.nodes > 1:
            whole = ["--overlap", f"--cpus-per-task={os.environ['SLURM_CPUS_ON_NODE']}", "--export=ALL"]
            command = ["srun", "--nodes=1", "--ntasks=1", f"--relative={node}", *whole, *command]
        environment = with_our_code({"GOMP_SPINCOUNT": "1000", **os.environ, "OMP_NUM_THREADS": str(sharing.threads)})
        environment.pop("MAIN_PORT", None)  # each run finds a free one
        environment |= {INTERVAL: "0.5"} if sys.stderr.isatty() else {}
        # A worker gets its own process session, so that Ctrl-C reaches only us.
        process = self._processes[slot] = subprocess.Popen(
            command,
            -1,
            None,
            subprocess.PIPE,
            subprocess.PIPE,
            subprocess.STDOUT,
            env=environment,
            start_new_session=True,
        )

        def listen() -> None:
            with process.stdout as lines:  # type: ignore[union-attr]
                for line in lines:
                    self._lines.put((slot, line.decode(errors="replace").rstrip("\n")))
            self._lines.put((slot, None))

        threading.Thread(target=listen, daemon=True).start()
        return process

    @contextmanager
    def _stopping_on_signals(self) -> Iterator[None]:
        def ask_to_stop(number: int, _: object) -> None:
            if self._is_stopping and number == signal.SIGINT:
                raise KeyboardInterrupt
            self._is_stopping = True
            hint = " (Ctrl-C again to quit now)" if number == signal.SIGINT else ""
            self._lines.put((_SIGNAL, f"stopping{hint}"))

        can_handle = threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, ask_to_stop) for number in STOP_SIGNALS if can_handle}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


class _Display:
    """On a terminal, a live bar for each run. In a log, each run's lines, after its name if several are running."""

    def __init__(self, total: int, jobs: int) -> None:
        self._total, self._is_shared, self._begun = total, min(jobs, total) > 1, 0
        self._labels: dict[int, str] = {}
        self._tasks: dict[int, bars.TaskID] = {}
        texts = [
            bars.TextColumn(text, markup=False, table_column=Column(no_wrap=True))
            for text in ("{task.description}", "{task.fields[detail]}")
        ]
        self._bars = bars.Progress(
            bars.BarColumn(bar_width=10), *texts, console=Console(stderr=True), transient=True, refresh_per_second=2
        )
        self._is_live = sys.stderr.isatty()
        self._all = self._bars.add_task("All runs", total=total, detail=f"0 of {total} done")

    def __enter__(self) -> Self:
        if self._is_live:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_live:
            self._bars.stop()

    def begin(self, slot: int, label: str) -> None:
        self._begun += 1
        self._labels[slot] = label = one_line(label)
        self._tasks[slot] = self._bars.add_task(label, total=None, detail="starting")
        note(f"== {label} ({self._begun} of {self._total})")

    def show(self, slot: int, line: str) -> None:
        if self._is_live and slot in self._tasks and (found := _PROGRESS.fullmatch(line)):
            done, total = (int(found[group].replace(",", "")) for group in (1, 2))
            self._bars.update(self._tasks[slot], completed=done, total=total, detail=line)
        elif line:
            note(f"[{self._labels[slot]}] {line}" if self._is_shared and slot in self._tasks else line)

    def end(self, slot: int) -> None:
        self._bars.remove_task(self._tasks.pop(slot))
        done = self._begun - len(self._tasks)
        self._bars.update(self._all, completed=done, detail=f"{done} of {self._total} done")
