"""A process that does a study's runs: `python -m pipeline.study.worker PLACE NPROC THREADS GPUS`.

It imports everything once, and forks for each run, so that no run pays for a start or inherits another's state. Runs
arrive on its input, and its output has their lines. That also works through srun.
"""

import base64
import gc
import json
import os
import pickle
import select
import signal
import sys
import traceback
from functools import partial
from importlib import import_module
from typing import Any, NoReturn

from looped_common.processes import collect_garbage_rarely, die_with_parent, exit_at_once

STOP, RESULT = b"stop\n", "\x1e"  # on the input; before the line of the output that ends a run
_STOPPED = 130
# What a run would otherwise import late.
_PRELOADED: tuple[str, ...] = (
    "pipeline.study.stages",
    "pipeline.evaluate.run",
    "pipeline.analyze.run",
    "torch._dynamo",
    "transformers",
)
_PRELOADED += ("altair", "pandas", "scipy.stats")


def encode(message: Any) -> bytes:
    """Only a study's own process writes to its workers."""
    return base64.b64encode(pickle.dumps(message)) + b"\n"


def main(place: int, nproc: int, threads: int, gpus: int) -> NoReturn:
    """`place` numbers the workers of this node."""
    die_with_parent()
    collect_garbage_rarely()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)  # the study says when to stop
    import torch

    if gpus:  # not asked of torch, since a fork cannot use CUDA once that has started
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(gpus)))
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[place * nproc : (place + 1) * nproc])
    else:
        torch.set_num_threads(1)
        os.environ["DS_ACCELERATOR"] = "cpu"
        import_module("pipeline.train.worker").import_deepspeed()
        import_module("pipeline.train.loop")
    for name in _PRELOADED:
        import_module(name)
    from pipeline.execute.launch import Placement
    from pipeline.runtime.provenance import code_state, package_versions

    code_state(), package_versions()  # of what was imported, whatever is edited later
    gc.freeze()
    placement = Placement(nproc, threads=None if gpus else threads)
    with os.fdopen(0, "rb", buffering=0) as orders:  # unbuffered, so that `select` sees every line
        for order in orders:
            if order != STOP:
                print(RESULT + _supervise(partial(_do, order, placement), orders), flush=True)
    exit_at_once(0)


def _supervise(run: Any, orders: Any) -> str:
    """Do `run` in a fork, pass on an order to stop, and return how it ended."""
    reader, writer = os.pipe()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # an order to stop waits until the fork can take it
    if not (child := os.fork()):
        die_with_parent()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
            os.write(writer, json.dumps(run()).encode())
        except KeyboardInterrupt:
            exit_at_once(_STOPPED)
        except BaseException:
            traceback.print_exc()
        exit_at_once(0)
    os.close(writer)
    while reader not in select.select([reader, orders], [], [])[0]:
        if not orders.readline():  # the study has gone, or will not wait
            exit_at_once(1)
        os.kill(child, signal.SIGTERM)
    with os.fdopen(reader, encoding="utf-8") as pipe:
        result, code = pipe.read(), os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    reason = f"its process ended with code {code}; if memory ran out, lower --jobs"
    return result or json.dumps({"is_stopped": True} if code == _STOPPED else {"error": reason})


def _do(order: bytes, placement: Any) -> dict[str, Any]:
    from pipeline.study.pending import RunWork
    from pipeline.study.stages import run_here, try_stage
    from pipeline.train.config import build_config

    member, settings, requests = pickle.loads(base64.b64decode(order))
    run_work = RunWork(member, build_config([settings], member.label), requests)  # which loads its plugins
    try_stage(run_work, partial(run_here, run_work, placement))
    return {"error": run_work.member.error, "is_other_run": run_work.member.is_other_run}


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
