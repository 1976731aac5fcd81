"""How a study's runs share this machine, or the nodes of a Slurm allocation."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass

import psutil
import torch

from looped_common.errors import UserError
from looped_common.limits import PROCESSES, check_limit
from pipeline.runtime.devices import GPUS, core_count, process_count
from pipeline.runtime.run_folder import RunFolder
from pipeline.study.arms import Study
from pipeline.study.plan import sequence_length
from pipeline.train.batches import BatchShape
from pipeline.train.config import RunConfig
from pipeline.train.cost import mean_flops_per_token
from pipeline.train.job import run_dir
from pipeline.train.memory import fit_batch

# Rough figures, which only decide how many runs to start at once.
_FLOPS = {"cuda": 0.4e12 * GPUS["H100"].peak_tflops, "cpu": 3e10}  # of one GPU, and of one core
_SCALING = {"cuda": 1.0, "cpu": 0.8}  # n of them are this power of n faster
_SHORTEST_STEP = 0.05  # seconds, however many share the work
_LIBRARY_BYTES = 1.5e9  # of a rank


@dataclass(frozen=True)
class Sharing:
    jobs: int  # runs at once, over all nodes
    nproc: int  # ranks of each run
    threads: int  # of each rank
    gpus: int  # of a node
    nodes: int

    def __str__(self) -> str:
        where = f" on {self.nodes} nodes" if self.nodes > 1 else ""
        return f"{self.jobs} runs at once{where}, each with --nproc {self.nproc} and OMP_NUM_THREADS={self.threads}"


def choose_sharing(study: Study, jobs: int | None, nproc: int | None) -> Sharing:
    """Fill in what is not given, so that the runs fit in memory and end soonest."""
    if jobs is not None and jobs < 1:
        raise UserError("--jobs: must be 1 or more")
    check_limit("--jobs", jobs or 1, PROCESSES)
    check_limit("--nproc", process_count(nproc), PROCESSES)
    gpus, threads = torch.cuda.device_count(), os.environ.get("OMP_NUM_THREADS", "")
    # The shell of an allocation may be on a login node, which says nothing of the nodes' cores and GPUs.
    nodes = int(os.environ.get("SLURM_JOB_NUM_NODES", 1)) if "SLURM_CPUS_ON_NODE" in os.environ else 1
    if jobs and 0 < gpus < math.ceil(jobs / nodes) * (nproc or 1):
        raise UserError(f"--jobs: at most {nodes * (gpus // (nproc or 1))} runs fit on the {nodes * gpus} GPUs here")
    left = _runs_left(study)

    def with_jobs(count: int) -> Sharing:
        used = min(nodes, count)
        beside = math.ceil(count / used)
        ranks = nproc or next((n for n in range(gpus // beside, 1, -1) if _divides(study, n)), 1)
        own = int(threads) if threads.isdigit() and int(threads) else max(core_count() // (beside * ranks), 1)
        return Sharing(count, ranks, own, gpus, used)

    if jobs:
        return with_jobs(jobs)
    most = (gpus or core_count() // (int(threads) or 1 if threads.isdigit() else 1)) // (nproc or 1)
    counts = sorted({min(nodes * beside, max(left, 1)) for beside in range(1, max(most, 1) + 1)} | {1})
    if len(counts) == 1:
        return with_jobs(1)
    estimate = _Estimate(study, "cuda" if gpus else "cpu")
    by_time = sorted(map(with_jobs, counts), key=lambda each: math.ceil(left / each.jobs) * estimate.step(each))
    return next(each for each in by_time if each.jobs == 1 or estimate.fits(each))


def _runs_left(study: Study) -> int:
    """The most that could start now: the trials that are left or, without any, the seeds."""

    def count(configs: Iterator[RunConfig]) -> int:
        return sum(not RunFolder(run_dir(config)).is_finished() for config in configs)

    if not study.is_tuned:
        return count(config for _, config in study.runs())
    return max(count(config for *_, config in study.trials()), len([*study.runs()]) - len(study.arms))


def _divides(study: Study, ranks: int) -> bool:
    try:
        return all(BatchShape.derive(arm.config.train, ranks) for arm in study.arms)
    except UserError:
        return False


class _Estimate:
    def __init__(self, study: Study, device: str) -> None:
        self._device, self._arms = device, [(arm.config, sequence_length(arm.config)) for arm in study.arms]
        steps = (mean_flops_per_token(each, length) * length * each.train.global_batch for each, length in self._arms)
        self._flops = sum(steps) / len(self._arms)

    def step(self, sharing: Sharing) -> float:
        """Seconds."""
        devices = sharing.nproc * (sharing.threads if self._device == "cpu" else 1)
        return max(self._flops / (_FLOPS[self._device] * devices ** _SCALING[self._device]), _SHORTEST_STEP)

    def fits(self, sharing: Sharing) -> bool:
        allowed = 2**20 * float(os.environ.get("SLURM_MEM_PER_NODE") or 0) or math.inf
        ranks = math.ceil(sharing.jobs / sharing.nodes) * sharing.nproc
        room = min(psutil.virtual_memory().available, allowed) / ranks - _LIBRARY_BYTES
        on_a_gpu = self._device == "cuda" and room > 0
        capacity = 0.9 * torch.cuda.get_device_properties(0).total_memory if on_a_gpu else math.inf
        fits = (fit_batch(config, length, 1, sharing.nproc, self._device, capacity) for config, length in self._arms)
        return all(fit.memory.total <= (capacity if on_a_gpu else room) for fit in fits)
