"""`looped train` as a whole beside the bare pass, its memory beside the plan's, and what reading and saving cost.

    python -m benchmarks.train_whole [speed] [memory] [frozen] [reading] [saving]

docs/performance.md has the method.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.train_model import (
    DEVICE,
    ON_GPU,
    SEQ_LEN,
    SMALL,
    TIMED_WIDTHS,
    in_a_fresh_process,
    looped,
    our_pass,
    print_table,
    seconds,
)
from data_prep import Recipe, prepare
from looped_common.settings import find_config, read_tree
from pipeline.execute.doctor import make_up_data
from pipeline.execute.launch import Placement
from pipeline.runtime.devices import Ranks
from pipeline.runtime.run_folder import RunFolder
from pipeline.train.batches import BatchShape, Stream
from pipeline.train.settings import DataSettings

# On a GPU, a step of the real run on 8 of them: the optimizer's share depends on it.
SEQUENCES, MICRO_BATCH = (160, 8) if ON_GPU else (8, 1)
WIDE = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 8, "head_dim": 128}


def looped_command(*arguments: str) -> str:
    return subprocess.run(
        [sys.executable, "-m", "pipeline", *arguments], check=True, stdout=subprocess.PIPE
    ).stdout.decode()


def write_config(scratch: Path, name: str, model: dict[str, Any], train: dict[str, Any]) -> str:
    config = {
        "model": {"family": "qwen", "layout": "4x7", **model},
        "data.path": str(scratch / "data"),
        "train": {"allow_repeats": True, "validate_every": 0, **train},
        "run.dir": str(scratch / name),
    }
    (scratch / f"{name}.yaml").write_text(json.dumps(config))
    return str(scratch / f"{name}.yaml")


def bare_rate() -> float:
    run = our_pass(looped(TIMED_WIDTHS), MICRO_BATCH, compiled=True)
    run()
    return MICRO_BATCH * SEQ_LEN / min(seconds(run) for _ in range(4))


def compare_speed(scratch: Path) -> None:
    train = {"steps": 3, "global_batch": SEQUENCES, "micro_batch": MICRO_BATCH, "compile": True}
    bare = in_a_fresh_process(bare_rate)
    looped_command("train", write_config(scratch, "speed", TIMED_WIDTHS, train), "--nproc=1")
    bare = max(bare, in_a_fresh_process(bare_rate))  # before and after, in case the machine's speed has changed
    # From the clock in each step's record, so that logging counts too. The first step compiles.
    first, *_, last = RunFolder(scratch / "speed").metrics()
    whole = (last["tokens"] - first["tokens"]) / (last["time"] - first["time"])
    print_table(
        [f"{SEQUENCES} sequences a step, compiled", "Tokens/s", "Share of the bare rate"],
        ["Forward and backward alone", f"{bare:,.0f}", "100%"],
        [f"`looped train`, at {last['mfu']:.0%} MFU", f"{whole:,.0f}", f"{whole / bare:.0%}"],
    )


def compare_memory(scratch: Path) -> None:
    sizes = {
        "4x7 at width 256": (SMALL, {}),
        "2x2 at width 1024, recomputing each block": (SMALL | WIDE | {"layout": "2x2"}, {"recompute": "block"}),
    }
    if ON_GPU:
        sizes = {
            "Qwen 4x7": ({}, {}),
            "Qwen 28x1, recomputing each block": ({"layout": "28x1"}, {"recompute": "block"}),
        }
    rows = []
    for index, (name, (model, train)) in enumerate(sizes.items()):
        batch = {"steps": 2, "global_batch": 2 * MICRO_BATCH, "micro_batch": MICRO_BATCH}
        config = write_config(scratch, f"memory-{index}", model, train | batch)
        planned = json.loads(looped_command("plan", config, "--json", "--gpus=1", f"--device={DEVICE.type}"))
        looped_command("train", config, "--nproc=1")
        peak = max(record["peak_memory"] for record in RunFolder(scratch / f"memory-{index}").metrics())
        estimate = planned["memory_bytes"]
        rows.append([name, f"{estimate / 1e9:.2f} GB", f"{peak / 1e9:.2f} GB", f"{estimate / peak - 1:+.0%}"])
    print_table(["Model", "`looped plan`", "Measured peak", "Error"], *rows)


def compare_frozen(scratch: Path) -> None:
    """SmolLM2-135M's shapes on one sequence of 512 tokens. A tiny model's run shows the libraries' own memory."""
    (scratch := scratch / "frozen").mkdir()
    make_up_data(scratch, vocab_size=1024, seq_len=512, documents=500)
    model = read_tree(find_config("retrofit"))["base"]["model"]
    tiny = model | {"hidden_size": 8, "intermediate_size": 8, "head_dim": 2, "vocab_size": 1024, "layout": "1x2"}
    runs = {"Libraries": (tiny, None), "Everything": (model, None), "The core": (model, ["core.*", "loop_mix.*"])}
    found = {}
    for name, (widths, trainable) in runs.items():
        config = write_config(scratch, name, widths, {"steps": 5, "global_batch": 1, "trainable": trainable})
        planned = json.loads(looped_command("plan", config, "--json", "--gpus=1", f"--device={DEVICE.type}"))
        looped_command("train", config, "--nproc=1")
        _, *records = RunFolder(scratch / name).metrics()
        peak = records[-1]["peak_memory"]
        found[name] = (
            min(each["seconds"] for each in records),
            peak,
            planned["memory_bytes"],
            planned["flops_per_token"],
        )
    libraries, (whole_time, whole_peak, _, whole_flops) = found.pop("Libraries")[1], found["Everything"]
    rows = [
        [
            name,
            f"{took:.1f} ({took / whole_time:.2f})",
            f"{flops / whole_flops:.2f}",
            f"{(peak - libraries) / 1e9:.2f} GB ({(peak - libraries) / (whole_peak - libraries):.2f})",
            f"{plan / peak - 1:+.0%}",
        ]
        for name, (took, peak, plan, flops) in found.items()
    ]
    print_table(["What trains", "Seconds a step", "FLOPs", "Peak above the libraries'", "The plan's error"], *rows)


def compare_reading(scratch: Path) -> None:
    """With nothing to overlap it, though training reads each step during the one before."""
    pairs = [{"prompt": "w1 w2 w3", **json.loads(line)} for line in (scratch / "text.jsonl").read_text().splitlines()]
    (scratch / "pairs.json").write_text(json.dumps(pairs))
    source = {"input": [scratch / "pairs.json"], "tokenizer": scratch / "tokenizer.json", "encoder": "tokenizers"}
    prepare(Recipe.model_validate(source | {"out": scratch / "answers", "prompt_column": "prompt"}), 1)
    stream = Stream.open(DataSettings(mix={str(scratch / "data"): 0.8, str(scratch / "answers"): 0.2}))
    shape, steps = BatchShape(1, 8, 20), range(1, 51)  # a rank's share of the real run on 8 GPUs

    def reading() -> float:
        batches = stream.batches(shape, 0, Ranks.join(), steps)
        next(batches)  # it opens the readers
        began = time.perf_counter()
        count = sum(1 for _ in batches)
        return (time.perf_counter() - began) / count

    def slowed(call: Callable[..., Any]) -> Callable[..., Any]:
        def after_a_wait(*arguments: Any, **options: Any) -> Any:
            time.sleep(0.02)
            return call(*arguments, **options)

        return after_a_wait

    times = {"Reading a mixture from the page cache": reading()}
    with patch.object(Path, "open", slowed(Path.open)), patch.object(os, "pread", slowed(os.pread)):
        times["With 20 ms added to each open and read"] = reading()
        with patch("data_prep.reader._READS_AT_ONCE", 1):
            steps = range(1, 4)
            times["The same, one read at a time"] = reading()
    print_table([f"{shape.per_rank} sequences", "Seconds"], *([name, f"{each:.3f}"] for name, each in times.items()))


def compare_saving(scratch: Path) -> None:
    """The real models, in a worker of their own."""
    placement = Placement(1)
    environment = placement.environment() | {"WORKER": "benchmarks.saving_worker"}
    for name in ("qwen/4x7", "llama/4x5"):
        subprocess.run(placement.command([name, str(scratch)]), env=environment, check=True)


def main() -> None:
    parts = {"speed": compare_speed, "memory": compare_memory, "frozen": compare_frozen}
    parts |= {"reading": compare_reading, "saving": compare_saving}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"any of {', '.join(parts)}; by default all")
    with tempfile.TemporaryDirectory() as scratch:
        make_up_data(Path(scratch), vocab_size=1024, seq_len=SEQ_LEN, documents=5000)
        for name in parser.parse_args().parts:
            parts[name](Path(scratch))


if __name__ == "__main__":
    main()
