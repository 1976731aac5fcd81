"""The processes that share one evaluation or analysis."""

import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from looped_common.errors import UserError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    device: torch.device

    @classmethod
    def join(cls) -> "Ranks":
        """The group that the launcher's RANK, WORLD_SIZE and LOCAL_RANK describe, or this process alone."""
        device = claim_device()
        if not is_worker():
            return cls(0, 1, device)
        if not dist.is_initialized():
            # Only results cross ranks, and a rank may wait hours for the slowest.
            dist.init_process_group("gloo", timeout=timedelta(hours=24))
        return cls(dist.get_rank(), dist.get_world_size(), device)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This rank's part of a list that is the same on all ranks."""
        return items[self.rank :: self.size]

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values


def claim_device() -> torch.device:
    """This rank's GPU, made current, or the CPU."""
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
        return device
    if os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0":
        raise UserError(
            f"{socket.gethostname()}: Slurm gave this job GPUs, but torch {torch.__version__} cannot use them; "
            "install the build of torch that suits the node's driver"
        )
    return torch.device("cpu")


def is_worker() -> bool:
    """Whether a launcher started this process as one of several."""
    return "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def process_count(requested: int | None) -> int:
    """`--nproc`, checked. By default one process per GPU, or one on a CPU."""
    gpus = torch.cuda.device_count()
    if requested is None:
        return max(gpus, 1)
    if requested < 1 or 0 < gpus < requested:
        raise UserError(f"--nproc: must be {f'from 1 to {gpus}, the GPUs here' if gpus else '1 or more'}")
    return requested


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def one_node_environment(processes: int) -> dict[str, str]:
    """For ranks that all run here: gloo on loopback, and the cores shared out."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    defaults = {"OMP_NUM_THREADS": str(max(cores // processes, 1)), "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    return defaults | dict(os.environ)


def run_on_ranks(processes: int, arguments: Sequence[str]) -> int:
    """Run `looped ARGUMENTS` as several ranks on this node, and return the exit code."""
    launcher = [sys.executable, "-P", "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--no-python"]
    command = [*launcher, sys.executable, "-P", "-m", "pipeline", *arguments]
    return subprocess.run(command, env=one_node_environment(processes), check=False).returncode
