"""The checks of `looped doctor`, as each rank runs them."""

import io
import itertools
import re
import shutil
import socket
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from packaging.utils import canonicalize_name
from torch import Tensor
from torch._inductor.utils import fresh_cache

from data_prep import read_manifest
from looped_common.files import NFS_DELAY, is_visible
from looped_common.progress import format_bytes
from looped_common.settings import CONSTRAINTS, Tree
from pipeline.model import ModelFolder
from pipeline.runtime.devices import Ranks
from pipeline.runtime.provenance import package_versions
from pipeline.runtime.run_folder import RunFolder
from pipeline.train.config import RunConfig, build_config
from pipeline.train.engine import connect
from pipeline.train.fused import find_obstacle
from pipeline.train.loop import run_attempt
from pipeline.train.reference import train_plainly

Verdict = tuple[bool, str]
_STEPS = 4
_WIDTHS = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}


def describe_versions() -> tuple[str, str]:
    """A label and a line. Versions other than the tested ones may well work, which the other checks show."""
    tested = dict(re.findall(r"(?m)^([\w.-]+)==([^\s;]+)", CONSTRAINTS.read_text()))
    installed = {canonicalize_name(name): version for name, version in package_versions().items()}
    installed[canonicalize_name("torch")] = torch.__version__  # a container's metadata may name another
    differences = [
        f"{name} {found} (tested: {version})"
        for name, version in sorted(tested.items(), key=lambda pin: pin[0] not in ("torch", "deepspeed", "accelerate"))
        if (found := installed.get(canonicalize_name(name), version)).partition("+")[0] != version
    ]
    if differences:
        return "note", f"{sys.executable} differs from constraints.txt: {', '.join(differences)}"
    return "ok", f"{sys.executable} has those of constraints.txt"


def check_compiler(ranks: Ranks) -> Verdict:
    # A kernel that was cached on a node with a compiler would hide that this node has none.
    with fresh_cache():
        obstacle = find_obstacle(ranks.device)
    if obstacle:
        advice = "install a C++ compiler and Python's headers (Python.h) on the nodes, or load them in `setup`"
        return False, f"{socket.gethostname()}: {obstacle}; {advice}"
    return True, f"torch.compile builds a kernel for {ranks.device.type}"


def check_collectives(ranks: Ranks) -> Verdict:
    """Run the collectives that training uses, on inputs with known answers."""
    numbers = torch.arange(ranks.size, device=ranks.device, dtype=torch.float32)
    gathered, exchanged = torch.empty_like(numbers), torch.empty_like(numbers)
    dist.all_gather(list(gathered.split(1)), numbers[ranks.rank : ranks.rank + 1].clone())
    dist.all_to_all_single(exchanged, ranks.rank * ranks.size + numbers)
    values = torch.ones(2**26 if ranks.device.type == "cuda" else 2**22, device=ranks.device)
    for _ in range(2):  # the first sets up the connections
        began = time.perf_counter()
        dist.all_reduce(values)
        values[0].item()
    rate = format_bytes(values.nbytes / (time.perf_counter() - began))
    passed = gathered.equal(numbers) and exchanged.equal(numbers * ranks.size + ranks.rank)
    hosts = len(set(ranks.gather(socket.gethostname())))
    summary = f"{ranks.size} x {ranks.device.type} on {hosts} host(s), {dist.get_backend()}; all-reduce at {rate}/s"
    return passed and bool((values == ranks.size**2).all()), summary


def check_storage(ranks: Ranks, folder: Path) -> Verdict:
    """Every rank reads what every other wrote."""
    seen = ranks.gather((socket.gethostname(), is_visible(folder, NFS_DELAY)))
    if missing := [host for host, is_seen in seen if not is_seen]:
        return False, f"{folder.parent} is not shared with {', '.join(sorted(set(missing)))}"
    files = [folder / f"rank-{rank}" for rank in range(ranks.size)]
    files[ranks.rank].write_text(str(ranks.rank))
    ranks.gather(None)
    if not all(is_visible(file, NFS_DELAY) and file.read_text() == str(rank) for rank, file in enumerate(files)):
        return False, f"{socket.gethostname()} does not see what other ranks wrote in {folder.parent}"
    return True, f"{folder.parent} is shared by all ranks, with {format_bytes(shutil.disk_usage(folder).free)} free"


def check_updates(ranks: Ranks, data: Path, stage: int, precision: str) -> Verdict:
    config = _config(ranks, data, f"{precision}-{stage}", {"zero_stage": stage, "precision": precision})
    run = _train(config, ranks)
    if not ranks.is_main:
        return True, ""
    records = list(run.metrics())
    reference, start = train_plainly(config, [record["lr"] for record in records]), train_plainly(config, [])
    expected = dict(reference.model.named_parameters())
    error = _distance(_weights(run), expected) / _distance(dict(start.model.named_parameters()), expected)
    # Muon and Adam ignore a gradient's scale, so a wrong average would show only here.
    scale = abs(records[0]["grad_norm"] / reference.grad_norms[0] - 1)
    # On a GPU, Muon iterates in bf16 whatever the precision.
    limit = 0.15 if precision == "bf16" else 0.05 if ranks.device.type == "cuda" else 1e-3
    summary = f"off one plain process by {error:.1e} of the distance moved, and {scale:.1e} of the gradient's norm"
    return max(error, scale) < limit, f"{summary} (limit {limit:g})"


def check_resuming(ranks: Ranks, data: Path) -> Verdict:
    whole = _train(_config(ranks, data, "whole", {}), ranks)
    config, steps = _config(ranks, data, "resumed", {}), itertools.count(1)
    _train(config, ranks, should_stop=lambda: next(steps) == _STEPS // 2)
    resumed = _train(config, ranks)
    if not ranks.is_main:
        return True, ""
    start = dict(train_plainly(config, []).model.named_parameters())
    error = _distance(_weights(resumed), _weights(whole)) / _distance(start, _weights(whole))
    limit = 0.05 if ranks.device.type == "cuda" else 0.0  # GPU kernels sum in no fixed order
    passed = error <= limit and resumed.attempts()[-1].from_step == _STEPS // 2
    return passed, f"off an undisturbed run by {error:.1e} of the distance moved (limit {limit:g})"


def _config(ranks: Ranks, data: Path, name: str, train: Tree) -> RunConfig:
    model = {"family": "qwen", "layout": "1+2x4+1", "history": "channel", "time": "loop_gate", "head_dim": 16}
    tree = {
        "model": model | _WIDTHS | {"vocab_size": read_manifest(data).vocab_size},
        "data.path": str(data),
        "train": {"steps": _STEPS, "global_batch": 2 * ranks.size, "micro_batch": 1, "allow_repeats": True},
        "optim": {"lr": 3e-3, "clip": 0.25},
        "run.dir": str(data.parent / name),
    }
    return build_config([tree, {"train": train | {"validate_every": 0}}], "doctor")


def _train(config: RunConfig, ranks: Ranks, should_stop: Callable[[], bool] = bool) -> RunFolder:
    with redirect_stderr(io.StringIO()):
        run_attempt(config, ranks, should_stop)
    return RunFolder(Path(str(config.run.dir)))


def _weights(run: RunFolder) -> dict[str, Tensor]:
    return ModelFolder.open(run.model).read_weights()


def _distance(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> float:
    return torch.cat([(first[name] - second[name]).detach().flatten() for name in first]).norm().item()


def _checks(ranks: Ranks, data: Path) -> Iterator[tuple[str, Callable[[], Verdict]]]:
    yield "collectives", partial(check_collectives, ranks)
    yield "shared storage", partial(check_storage, ranks, data.parent)
    yield "compiler", partial(check_compiler, ranks)
    for precision in ("fp32", "bf16") if ranks.device.type == "cuda" else ("fp32",):
        for stage in range(4):
            yield f"ZeRO-{stage} in {precision}", partial(check_updates, ranks, data, stage, precision)
    yield "save and resume", partial(check_resuming, ranks, data)


def run_checks(data: Path) -> int:
    ranks, failed = connect(timeout_minutes=5), False
    data = ranks.gather(data)[0]
    if ranks.is_main:
        label, versions = describe_versions()
        print(f"{label:<7}{'versions':<17}{versions}", flush=True)
    for name, check in _checks(ranks, data):
        verdicts = ranks.gather(check())
        passed, summary = min(verdicts, key=lambda verdict: verdict[0])  # the first failure, or else rank 0's summary
        if ranks.is_main:
            print(f"{'ok' if passed else 'FAILED':<7}{name:<17}{summary}", flush=True)
        failed |= not passed
        if failed and name in ("collectives", "shared storage"):  # the other checks depend on these two
            break
    ranks.gather(None)
    return int(failed)
