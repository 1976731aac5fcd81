"""Jobs run in forked processes that die with their parent."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Any, TypeVar

from looped_common.errors import UserError

Job = TypeVar("Job")
Result = TypeVar("Result")

_function: Callable[[Any], Any]


def default_workers() -> int:
    """The cores that this process may use, which is what Slurm granted. Beyond 32 the disk is the limit."""
    return min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, 32)


@contextmanager
def in_workers(
    function: Callable[[Job], Result], jobs: Sequence[Job], workers: int
) -> Iterator[Iterator[tuple[Job, Result]]]:
    """Start the jobs, and give them back with their results as they finish.

    Forking hands each worker the loaded tokenizer and imports, which would otherwise take longer than a small job.
    """
    context = multiprocessing.get_context("fork")
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(max(min(workers, len(jobs)), 1), context, _start_worker, (function,)) as pool:
        try:
            futures = {pool.submit(_run, job): job for job in jobs}
            yield ((futures[future], future.result()) for future in as_completed(futures))
        except BrokenProcessPool as error:
            advice = "run the command again to go on, with fewer --workers if memory ran out"
            raise UserError(f"a worker was killed; {advice}") from error
        except BaseException:
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()
            raise


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=_die_with_parent, daemon=True).start()


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run(job: Any) -> Any:
    return _function(job)
