"""`train.profile`: a trace of a few steps for Perfetto, and a summary of where their time went."""

import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function

from looped_common.files import atomic_file
from looped_common.progress import note, warn
from looped_common.tables import show, terminal_table
from pipeline.runtime.run_folder import RunFolder

_PHASE = "looped: "
# Patterns for the names of a GPU's kernels and a CPU's operators. The first that matches applies.
_KINDS = {
    "communication": r"nccl|gloo|c10d",
    "attention": r"attention|flash|fmha|sdpa",
    "matrix products": r"gemm|nvjet|cutlass|xmma|^aten::(add|b|badd)?b?mm",
    "compiled kernels": r"triton|compiledf|inductor",
    "copies": r"memcpy|memset|copy",
    "other kernels": r"",
}
_LONGEST_SHOWN = 8


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Names a part of a step, in the trace and in the summary."""
    with record_function(_PHASE + name):
        yield


class Profiler:
    """Traces the steps in `wanted`, [first, last], that are among this attempt's `steps`."""

    def __init__(self, wanted: list[int] | None, steps: range, run: RunFolder, device: torch.device) -> None:
        self._steps = range(max(wanted[0], steps.start), min(wanted[1] + 1, steps.stop)) if wanted else range(0)
        self._run, self._on_gpu = run, device.type == "cuda"
        self._trace: profile | None = None
        if wanted and not self._steps:
            warn(f"train.profile: this attempt starts at step {steps.start}, so it traces nothing; name later steps")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self._trace and failure:
            self._trace.stop()
        elif self._trace:  # the run was stopped within these steps
            self._finish(self._trace)

    def before_step(self, step: int) -> None:
        if step in self._steps and self._trace is None:
            self._trace = profile(activities=[ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if self._on_gpu else [])])
            self._trace.start()
            self._began = time.perf_counter()
        if step in self._steps:
            self._last = step
        elif self._trace:
            self._finish(self._trace)

    def _finish(self, trace: profile) -> None:
        seconds, first, self._trace = time.perf_counter() - self._began, self._steps.start, None
        trace.stop()
        path = self._run.trace(first, self._last)
        with atomic_file(path) as temporary:
            trace.export_chrome_trace(str(temporary))
        count, events = self._last - first + 1, trace.events()

        def table(title: str, microseconds: Sequence[tuple[str, float]]) -> None:
            rows = [(name, f"{each / 1e3 / count:,.1f}", f"{each / 1e6 / seconds:.0%}") for name, each in microseconds]
            show(terminal_table(["", "ms a step", "share"], rows, ["ms a step", "share"], title))

        kernels = _kernel_times(events, self._on_gpu)
        note(f"Steps {first} to {self._last} took {seconds / count:.3g} s each on rank 0, with the profiler's overhead")
        table("By phase, on the host", _phase_times(events, 1e6 * seconds).most_common())
        if kernels:
            table("By kind of work", _by_kind(kernels, 1e6 * seconds, self._on_gpu).most_common())
            table("The longest kernels", [(name[:70], each) for name, each in kernels.most_common(_LONGEST_SHOWN)])
        else:
            warn("the trace has no kernels, because CUPTI did not start; the site may forbid profiling its GPUs")
        note(f"Open {path} in Perfetto (https://ui.perfetto.dev)")


def _phase_times(events: list[Any], total: float) -> Counter[str]:
    """A phase inside another, as the optimizer is inside the last backward pass, counts only once."""
    times: Any = Counter()
    for event in events:
        if event.name.startswith(_PHASE) and event.device_type == DeviceType.CPU:
            times[event.name.removeprefix(_PHASE)] += event.cpu_time_total
            outer = event.cpu_parent
            while outer and not outer.name.startswith(_PHASE):
                outer = outer.cpu_parent
            if outer:
                times[outer.name.removeprefix(_PHASE)] -= event.cpu_time_total
    times["the rest"] = max(total - times.total(), 0)
    return times


def _kernel_times(events: list[Any], on_gpu: bool) -> Counter[str]:
    """By name: a GPU's kernels, or a CPU's operators without those that they call."""
    times: Any = Counter()
    for event in events:
        if not event.is_user_annotation and event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU):
            times[event.name] += event.self_device_time_total if on_gpu else event.self_cpu_time_total
    return times


def _by_kind(kernels: Counter[str], total: float, on_gpu: bool) -> Counter[str]:
    times: Any = Counter()
    for name, each in kernels.items():
        times[next(kind for kind, pattern in _KINDS.items() if re.search(pattern, name.lower()))] += each
    times["the GPU is idle" if on_gpu else "Python, and waiting"] = max(total - times.total(), 0)
    return times
