"""Ranks on a CPU as forks of a process that has imported everything, which spares each run two long starts."""

import multiprocessing
import os
import sys
from collections.abc import Mapping
from multiprocessing.connection import wait
from pathlib import Path

import torch

from looped_common.processes import exit_at_once
from pipeline.train import worker


class ForkedRanks:
    """Stands for `accelerate launch`. The caller must never have used a second thread, as OpenMP's do not fork."""

    def __init__(self, config: Path, environment: Mapping[str, str], ranks: int, threads: int) -> None:
        shared = {"MASTER_ADDR": environment["MAIN_HOST"], "MASTER_PORT": environment["MAIN_PORT"]}
        shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "ACCELERATE_USE_DEEPSPEED": "true"}

        def run(rank: int) -> None:
            os.environ.update({**environment, **shared, "RANK": str(rank), "LOCAL_RANK": str(rank)})
            torch.set_num_threads(threads)
            sys.argv[1:] = [str(config)]
            exit_at_once(worker.main())

        self._ranks = [multiprocessing.get_context("fork").Process(target=run, args=[rank]) for rank in range(ranks)]
        for rank in self._ranks:
            rank.start()

    def wait(self) -> int:
        """The exit code of the first rank that fails. The others would wait for it for ever, so they are killed."""
        running, code = {rank.sentinel: rank for rank in self._ranks}, 0
        while running:
            (rank := running.pop(wait(running)[0])).join()  # type: ignore[arg-type]
            if code := code or rank.exitcode or 0:
                self.kill()
        return code

    def kill(self) -> None:
        for rank in self._ranks:
            rank.kill()
