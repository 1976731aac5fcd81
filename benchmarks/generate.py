"""Cached greedy decoding beside transformers' `generate` on the unrolled export of the same weights.

    python -m benchmarks.generate

Prints a Markdown table. docs/generation.md describes the method.
"""

import argparse
import tempfile
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.generation.streamers import BaseStreamer
from transformers.utils.logging import disable_progress_bar

from benchmarks.scaled import scaled_qwen
from pipeline import LoopedLM, load_model
from pipeline.convert.exporting import export_model
from pipeline.generate.casting import cast_for_decoding
from pipeline.generate.decoding import Decoding, GenerationSettings
from pipeline.generate.text import choose_device
from pipeline.runtime.devices import resolve_precision

BATCHES = {7: (1, 8), 21: (1,)}  # by loop count


class Run(NamedTuple):
    prefill_ms: float
    decode_ms: float
    tokens: list[list[int]]

    @classmethod
    def of(cls, start: float, times: list[float], tokens: list[list[int]]) -> "Run":
        return cls(1000 * (times[0] - start), 1000 * float(np.mean(np.diff(times))), tokens)


class Stopwatch(BaseStreamer):
    """transformers hands it the prompts, then each step's tokens."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: Tensor) -> None:
        self.times.append(perf_counter())

    def end(self) -> None:
        del self.times[0]


def run_looped(model: LoopedLM, prompts: list[list[int]], loops: int, new_tokens: int) -> Run:
    start, times = perf_counter(), []
    tokens: list[list[int]] = [[] for _ in prompts]
    for step in Decoding(model, prompts, GenerationSettings(loops=loops, max_new_tokens=new_tokens)):
        tokens[step.prompt].append(step.choice.token)
        if step.prompt == 0:
            times.append(perf_counter())
    return Run.of(start, times, tokens)


@torch.inference_mode()
def run_stock(model: Any, prompts: list[list[int]], new_tokens: int) -> Run:
    longest, stopwatch = max(map(len, prompts)), Stopwatch()
    padded = torch.tensor([[-1] * (longest - len(prompt)) + prompt for prompt in prompts], device=model.device)
    inputs = {"input_ids": padded.clamp(min=0), "attention_mask": (padded >= 0).long()}
    start = perf_counter()
    output = model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False, pad_token_id=0, streamer=stopwatch)
    return Run.of(start, stopwatch.times, output[:, longest:].tolist())


def contest(ours: LoopedLM, stock: Any, loops: int, batch: int, arguments: argparse.Namespace) -> str:
    # Lengths fall from the full one to just over half of it, so a batch needs padding.
    lengths = [arguments.prompt_tokens - row * arguments.prompt_tokens // (2 * batch) for row in range(batch)]
    prompts = [torch.randint(ours.config.vocab_size, (length,)).tolist() for length in lengths]
    their_runs, our_runs = [], []
    for _ in range(arguments.repeats):
        their_runs.append(run_stock(stock, prompts, arguments.new_tokens))
        our_runs.append(run_looped(ours, prompts, loops, arguments.new_tokens))
    cells = []
    for field in ("decode_ms", "prefill_ms"):
        theirs, mine = (min(getattr(run, field) for run in runs) for runs in (their_runs, our_runs))
        cells += [f"{theirs:.1f} / {mine:.1f}", f"{theirs / mine:.2f}×"]
    same = "yes" if our_runs[0].tokens == their_runs[0].tokens else "no"
    return f"| {ours.config.hidden_size} | {loops} | {batch} | {' | '.join(cells)} | {same} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shrink", type=int, nargs="+", choices=(1, 2, 4, 8), default=[8, 2], help="1 is full size")
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    arguments, device, rows = parser.parse_args(), choose_device(None), []
    disable_progress_bar()
    dtype = torch.bfloat16 if resolve_precision("auto", device) == "bf16" else torch.float32
    for shrink in arguments.shrink:
        for loops, batches in BATCHES.items():
            with tempfile.TemporaryDirectory() as scratch:
                source, export = Path(scratch, "model"), Path(scratch, "export")
                scaled_qwen(shrink).save(source)
                export_model(source, export, unroll=loops)
                ours = cast_for_decoding(load_model(source, device), "auto")
                stock = AutoModelForCausalLM.from_pretrained(export, dtype=dtype).to(device)
                for parameter in stock.parameters():
                    parameter.data = parameter.data.clone()  # out of the mapped file and aligned, as ours are
                rows += [contest(ours, stock, loops, batch, arguments) for batch in batches]
    print(
        "| Width | Loops | Batch | Decoding, ms a step: transformers / Looped | Speed-up "
        "| Prefill, ms: transformers / Looped | Speed-up | Same tokens |",
        "|---" * 8 + "|",
        *rows,
        sep="\n",
    )


if __name__ == "__main__":
    main()
