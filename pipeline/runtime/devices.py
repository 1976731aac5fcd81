"""Where the work runs: precision, what a device can do, and the ranks that share a job."""

import atexit
import ctypes
import os
import platform
import resource
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist

from looped_common.errors import UserError
from looped_common.processes import die_with_parent

Precision = Literal["auto", "bf16", "fp32"]


def resolve_precision(precision: Precision, device: torch.device) -> Precision:
    if precision != "auto":
        return precision
    return "bf16" if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"


def autocast(precision: Precision, device: torch.device) -> torch.autocast:
    enabled = resolve_precision(precision, device) == "bf16"
    # With one cached bf16 copy of a shared weight, its K gradients would be summed in bf16.
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled, cache_enabled=not torch.is_grad_enabled())


class GPU(NamedTuple):
    peak_tflops: float  # dense bf16, from the maker's data sheet
    memory_gb: float  # beside CUDA's context


# The first name that is found in a device's name applies.
GPUS = {
    "GB200": GPU(2500, 186),
    "B200": GPU(2250, 180),
    "H200 NVL": GPU(835, 149),
    "H200": GPU(989, 149),
    "H100 NVL": GPU(835, 94),
    "H100 PCIe": GPU(756, 84),
    "H100": GPU(989, 84),
    "A100": GPU(312, 84),
}
# Logits held at once. A CPU is fastest when they stay near its cache, a GPU when the products are large.
_LOGITS_AT_ONCE = {"cpu": 2**24, "cuda": 2**29}
_M_MMAP_THRESHOLD = -3


def peak_flops(device: torch.device, precision: str) -> float:
    """One rank's peak FLOP/s: the data sheet's where we know it, else the measured rate of a large product."""
    on_gpu = device.type == "cuda"
    if on_gpu and precision == "bf16":
        for name, gpu in GPUS.items():
            if name in torch.cuda.get_device_name(device):
                return gpu.peak_tflops * 1e12
    size = 8192 if on_gpu else 768
    matrix = torch.ones(size, size, device=device, dtype=torch.bfloat16 if on_gpu and precision == "bf16" else None)
    seconds = []
    for _ in range(5 if on_gpu else 30):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


def peak_memory(device: torch.device) -> int:
    """The most bytes that this rank has held."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def usable_memory(device: torch.device) -> int:
    """The bytes that this rank may still use: a GPU's free memory, or the rank's share of half the node's memory."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2 // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def chunk_rows(vocab_size: int, device: torch.device) -> int:
    """How many positions to compute logits for at once."""
    return max(_LOGITS_AT_ONCE.get(device.type, 2**24) // vocab_size // 128, 2) * 128


def forbid_tf32() -> None:
    """Container images round fp32 products to TF32's ten bits, so `fp32` would be less precise at some sites."""
    torch.set_float32_matmul_precision("highest")


def expect_changing_shapes() -> None:
    """Turn off cuDNN attention, an H100's default, which spends tens of milliseconds planning each new shape."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def return_freed_memory(device: torch.device) -> None:
    """Make glibc unmap large freed blocks, since recomputation fragments a CPU's heap. This costs some page faults."""
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**18)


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
            # If gloo's threads outlive Python they can abort this rank, and the launcher then kills the writer.
            atexit.register(dist.destroy_process_group)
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

    def from_main(self, find: Callable[[], T]) -> T:
        """Run `find` on rank 0, and give every rank its result or error. Nodes may see a shared folder differently."""
        try:
            found = find() if self.is_main else None
        except ValueError as error:  # a UserError, or the model's own
            self.gather((None, str(error)))
            raise
        value, refusal = self.gather((found, ""))[0]
        if refusal:
            raise UserError(refusal)
        return cast(T, value)


def claim_device() -> torch.device:
    """This rank's GPU, made current, or the CPU."""
    forbid_tf32()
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


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def one_node_environment(processes: int) -> dict[str, str]:
    """The environment for ranks that all run on this node: gloo on loopback, and the cores shared out."""
    threads = max(core_count() // processes, 1)
    defaults = {"OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    return defaults | dict(os.environ)


def run_on_ranks(processes: int, arguments: Sequence[str]) -> int:
    """Run `looped ARGUMENTS` as several ranks on this node, and return the exit code."""
    launcher = [sys.executable, "-P", "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--no-python"]
    command = [*launcher, sys.executable, "-P", "-m", "pipeline", *arguments]
    orphaned = partial(die_with_parent, signal.SIGTERM)  # on which the launcher ends its ranks
    return subprocess.run(command, env=one_node_environment(processes), preexec_fn=orphaned, check=False).returncode
