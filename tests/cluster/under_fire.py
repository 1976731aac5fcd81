"""A run with a plugin and a mixture is killed again and again, and must end where an undisturbed one does.

    python -m tests.cluster.under_fire [--kills 100] [--seed 0]

Each attempt has another number of ranks and ZeRO stage. The ranks are forks of this process, which saves the imports,
and the victim kills itself, so that the seed decides where and not the machine's load.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
from collections import Counter
from functools import partial
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path

os.environ |= {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}

from pipeline.train import worker

worker.import_deepspeed()

import torch  # noqa: E402

from data_prep import Recipe, prepare  # noqa: E402
from looped_common.processes import exit_at_once  # noqa: E402
from pipeline.model import ModelFolder  # noqa: E402
from pipeline.runtime.devices import free_port, one_node_environment  # noqa: E402
from pipeline.runtime.provenance import code_state, package_versions  # noqa: E402
from pipeline.runtime.run_folder import RunFolder  # noqa: E402
from tests.shards import make_data, tiny_run  # noqa: E402

PLUGIN = """
import torch

from pipeline.extend import INITIAL, InitialScheme

@INITIAL.add("leaky")
class Leaky(InitialScheme):
    def __init__(self, config):
        super().__init__(config)
        self.mix = torch.nn.Parameter(torch.zeros(config.hidden_size, config.hidden_size))

    def forward(self, hidden, anchor):
        return hidden + anchor @ self.mix
"""
MOMENTS = ("in a step", "in a step", "in a save", "in a save", "while resuming")
SAVE_EVERY = 2
DEADLINE_SECONDS = 600


def start_ranks(arguments, count, victim=None, set_trap=None):
    port = free_port()

    def as_rank(rank):
        numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "MASTER_PORT": port}
        os.environ |= one_node_environment(count) | {key: str(value) for key, value in numbers.items()}
        os.environ |= {"MASTER_ADDR": "127.0.0.1", "ACCELERATE_USE_DEEPSPEED": "true"}
        sys.argv[1:] = arguments
        if rank == victim:
            set_trap()
        exit_at_once(worker.main())

    ranks = [multiprocessing.get_context("fork").Process(target=as_rank, args=[rank]) for rank in range(count)]
    for rank in ranks:
        rank.start()
    return ranks


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_after_step(run, attempt, step):
    """In the next forward pass."""

    def trap(module, _):
        if type(module).__name__ != "Leaky":
            return
        has_rewound = any(each.from_step is not None for each in run.attempts()[attempt:])
        if has_rewound and any(record["step"] >= step for record in run.last_metrics(1)):
            die()

    torch.nn.modules.module.register_module_forward_pre_hook(trap)


def die_at_a_write(run, first, later):
    """At the `later`th change to the run, after one to a path that holds `first`."""
    countdown = None

    def trap(event, arguments):
        nonlocal countdown
        is_write = event in ("os.rename", "os.mkdir", "os.remove") or (event == "open" and arguments[2] & os.O_ACCMODE)
        if is_write and (path := str(arguments[0])).startswith(str(run.path)):
            countdown = later if countdown is None and first in path.removeprefix(str(run.path)) else countdown
            if countdown == 0:
                die()
            countdown = countdown and countdown - 1

    sys.addaudithook(trap)


def kill_once(run, arguments, count, moment, draw):
    saved = max(run.checkpoint_steps(), default=0)
    a_later_save = (saved // SAVE_EVERY + draw.randint(1, 2)) * SAVE_EVERY
    set_trap = {
        "in a step": partial(die_after_step, run, len(run.attempts()), saved + draw.randint(1, 3)),
        "while resuming": partial(die_at_a_write, run, "attempts", draw.randrange(8)),
        "in a save": partial(die_at_a_write, run, f"step-{a_later_save:07}", draw.randrange(24)),
        "in the last save": partial(die_at_a_write, run, "/model/", 2),
    }[moment]
    victim = draw.randrange(count) if moment == "in a step" else 0  # only rank 0 writes
    ranks = start_ranks(arguments, count, victim, set_trap)
    wait([rank.sentinel for rank in ranks], DEADLINE_SECONDS)
    ranks[victim].join(10)
    codes = [rank.exitcode for rank in ranks]
    for rank in ranks:  # as the launcher does
        rank.kill()
        rank.join()
    assert codes[victim] == -signal.SIGKILL, (moment, codes)


def finish(arguments, count):
    for rank in start_ranks(arguments, count):
        rank.join(DEADLINE_SECONDS)
        assert rank.exitcode == 0


def make_mixture(folder, draw):
    """Plain text, and questions whose answers alone are targets, so that ranks differ in how many they have."""
    text = make_data(folder / "text")

    def words():
        return " ".join(f"w{draw.randrange(50)}" for _ in range(draw.randint(1, 6)))

    (pairs := folder / "pairs.jsonl").write_text(
        "\n".join(json.dumps({"q": words(), "a": words()}) for _ in range(300))
    )
    recipe = {"input": [pairs], "tokenizer": text / "tokenizer.json", "encoder": "tokenizers", "seq_len": 16}
    prepare(Recipe(**recipe, prompt_column="q", text_column="a", val_fraction=0.1, out=folder / "answers"), 1)
    return {str(text): 0.6, str(folder / "answers"): 0.4}


def weights(folder):
    return torch.cat([tensor.flatten() for _, tensor in sorted(ModelFolder.open(folder).read_weights().items())])


def main(folder, kills, seed):
    for late in ("pipeline.train.loop", "torch._dynamo", "transformers.integrations.deepspeed"):
        import_module(late)
    code_state(), package_versions()
    steps, draw = 2 * kills + 4, random.Random(seed)
    (folder / "leaky.py").write_text(PLUGIN)
    train = {"steps": steps, "micro_batch": 2, "allow_repeats": True, "milestones": [1]}
    train |= {"checkpoint_every": SAVE_EVERY, "validate_every": 3 * SAVE_EVERY, "validate_loops": [2]}
    tree = tiny_run(None, plugins=[str(folder / "leaky.py")], model={"initial": "leaky", "layout": "2x2"}, train=train)
    (config := folder / "run.yaml").write_text(json.dumps(tree | {"data": {"mix": make_mixture(folder, draw)}}))
    calm, run = RunFolder(folder / "calm"), RunFolder(folder / "shelled")
    finish([str(config), f"run.dir={calm.path}", "train.checkpoint_every=0"], 1)

    def changed():
        return [str(config), f"run.dir={run.path}", f"train.zero_stage={draw.randrange(4)}"], draw.randint(1, 3)

    moments = [*(draw.choice(MOMENTS) for _ in range(kills - 1)), "in the last save"]
    for moment in moments:
        kill_once(run, *changed(), moment, draw)
    assert not run.is_finished()
    finish(*changed())

    assert [record["step"] for record in run.metrics()] == list(range(1, steps + 1))
    pairs = list(zip(run.metrics(), calm.metrics(), strict=True))
    assert all(ours.keys() == theirs.keys() for ours, theirs in pairs)  # no validation is lost
    loss = max(abs(ours[key] - theirs[key]) for ours, theirs in pairs for key in ours if "loss" in key)
    moved = (weights(calm.model) - weights(calm.checkpoint(1))).norm()
    error = float((weights(run.model) - weights(calm.model)).norm() / moved)
    ranks = sorted({attempt.ranks for attempt in run.attempts()})
    return {"kills": Counter(moments), "steps": steps, "ranks": ranks, "loss_error": loss, "weight_error": error}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(main(Path(scratch), **vars(parser.parse_args()))))
