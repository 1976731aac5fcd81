"""Progress on standard error: a live bar on a terminal, plain lines in a log."""

import os
import sys
import time
from functools import cache
from typing import Self

from rich import progress as bars
from rich.console import Console

INTERVAL = "LOOPED_PROGRESS_SECONDS"  # set by a command that draws another process's progress


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    note(f"warning: {message}")


warn_once = cache(warn)  # for what several stages of one command would each say


def format_count(count: float) -> str:
    """1234567 as `1.23M`."""
    for suffix, size in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if abs(count) >= size * 0.9995:
            return f"{count / size:.3g}{suffix}"
    return f"{count:.3g}"


def format_bytes(count: float) -> str:
    for suffix, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if count >= size:
            return f"{count / size:.1f} {suffix}"
    return f"{count / 1e3:.1f} kB"


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return f"{days}d {hours}h" if days else f"{hours}h {minutes:02}m" if hours else f"{minutes}m {seconds:02}s"


class Progress:
    """Counts from `start` to `total` and estimates the time left. Use it in a `with` block."""

    def __init__(self, label: str, total: int, *, start: int = 0, quiet: bool = False, interval: float = 10) -> None:
        interval = min(interval, float(os.environ.get(INTERVAL, interval)))
        self._label, self._total, self._start, self._quiet, self._interval = label, total, start, quiet, interval
        self.done = start
        self._began = time.monotonic()
        self._printed = -float("inf")
        self._bar: bars.Progress | None = None
        if sys.stderr.isatty() and not quiet:
            columns = bars.BarColumn(bar_width=16), bars.TextColumn("{task.description}", markup=False)
            self._bar = bars.Progress(*columns, console=Console(stderr=True), refresh_per_second=2)
            self._task = self._bar.add_task(label, total=total, completed=start)

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def advance(self, amount: int = 1, detail: str = "", seconds_left: float | None = None) -> None:
        self.done += amount
        if self._quiet:
            return
        if seconds_left is None and self.done > self._start:
            seconds_left = self.elapsed * max(self._total - self.done, 0) / (self.done - self._start)
        left = "" if seconds_left is None else f"{format_duration(seconds_left)} left"
        line = "  ".join(filter(None, (f"{self._label} {self.done:,}/{self._total:,}", detail, left)))
        if self._bar:
            self._bar.update(self._task, completed=self.done, description=line)
        elif self.done >= self._total or time.monotonic() - self._printed >= self._interval:
            self._printed = time.monotonic()
            note(line)
