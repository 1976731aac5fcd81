"""Skip interventions that restart from stored states, beside one full forward pass for each skip.

    python -m benchmarks.analyze_skips

It times every intervention of a shrunken Qwen 4x7 at r = 21, on random weights and tokens, as the work does not depend
on them. The baseline runs the same model code and accumulates the same norms, with and without the logits. Each time is
the best of two, and the responses are compared. Peak memory is a fresh process's at r = 3, for two batches and for ten.
`--shrink 1 --seq-len 2048` is one sequence at the paper's size.
"""

import argparse
import multiprocessing
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.scaled import scaled_qwen
from looped_common.progress import note
from pipeline import LoopedLM
from pipeline.analyze.measure import TOKENS_AT_ONCE, CleanPass, measure, measure_batch, measure_responses
from pipeline.inference.batches import MicroBatch
from pipeline.inference.heldout import HeldOut
from pipeline.model import Context, Site
from pipeline.runtime.devices import Ranks
from tests.shards import make_data

MEMORY_LOOPS, MEMORY_BATCHES = 3, (2, 10)


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    def now() -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return perf_counter()

    start = now()
    result = function()
    return now() - start, result


def full_passes(model: LoopedLM, input_ids: Tensor, loops: int) -> tuple[Tensor, float]:
    """The responses, and the seconds of it all that went on logits."""
    blocks, clean, on_logits = model.layout.executed_depth(loops), [], 0.0
    responses = torch.zeros(len(input_ids), blocks, blocks, device=input_ids.device)

    def tap(source: int | None, site: Site, x: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
        if site.depth == source:
            return x
        output = run(x)
        if source is None:
            clean.append(output - x)
        elif site.depth > source:
            responses[:, source, site.depth] = (output - x).sub_(clean[site.depth]).norm(dim=-1).mean(-1)
        return output

    for source in (None, *range(blocks - 1)):  # no block comes after the last
        hidden = model.read_out(model.unroll(model.embed(input_ids, loops, Context(tap=partial(tap, source)))))
        on_logits += timed(partial(model.lm_head, hidden))[0]
    return responses, on_logits


@torch.inference_mode()
def compare_speed(arguments: argparse.Namespace) -> None:
    device, loops = Ranks.join().device, arguments.loops
    model = scaled_qwen(arguments.shrink).to(device)
    input_ids = torch.randint(model.config.vocab_size, (1, arguments.seq_len), device=device)
    batch = MicroBatch.of_text(input_ids)
    ours = {
        "The interventions": lambda: measure_responses(CleanPass(model, batch, loops), lambda _: None).cpu(),
        "With geometry and each loop's loss": lambda: measure_batch(model, batch, loops, "fp32", lambda _: None)[
            "response"
        ],
    }
    model(input_ids, loops)  # warms up the kernels and the allocator
    times: dict[str, list[float]] = {name: [] for name in ("full", "no logits", *ours)}
    gaps = {}
    for repeat in range(arguments.repeats):
        note(f"Repeat {repeat + 1} of {arguments.repeats}")
        seconds, (expected, on_logits) = timed(partial(full_passes, model, input_ids, loops))
        times["full"].append(seconds)
        times["no logits"].append(seconds - on_logits)
        for name, function in ours.items():
            seconds, found = timed(function)
            times[name].append(seconds)
            gaps[name] = np.abs(np.asarray(found) - expected.cpu().numpy()).max()

    best = {name: min(seconds) for name, seconds in times.items()}
    print(
        f"Qwen 4x7 at 1/{arguments.shrink} width, {model.layout.executed_depth(loops)} executed blocks, "
        f"{arguments.seq_len} tokens. A full pass for each skip takes {best['full']:.1f} s, "
        f"or {best['no logits']:.1f} s without its logits.\n"
    )
    print("| Looped | Time | Speed-up | Against passes without logits | Largest gap in a response |")
    print("|---" * 5 + "|")
    for name in ours:
        ratios = " | ".join(f"{best[peer] / best[name]:.2f}×" for peer in ("full", "no logits"))
        print(f"| {name} | {best[name]:.1f} s | {ratios} | {gaps[name]:.0e} |")


def peak_megabytes(data: Path, shrink: int, sequences: int) -> float:
    ranks = Ranks.join()
    measure(
        scaled_qwen(shrink).to(ranks.device), HeldOut.open({data: 1}, False, sequences), MEMORY_LOOPS, "fp32", ranks
    )
    if ranks.device.type == "cuda":
        return torch.cuda.max_memory_allocated() / 1e6
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def compare_memory(arguments: argparse.Namespace, scratch: Path) -> None:
    counts = [batches * max(TOKENS_AT_ONCE // arguments.seq_len, 1) for batches in MEMORY_BATCHES]
    # A document has 23 tokens on average, and a tenth of them are held out.
    data = make_data(scratch, documents=counts[-1] * arguments.seq_len, seq_len=arguments.seq_len)
    peaks = []
    for sequences in counts:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            peaks.append(pool.apply(peak_megabytes, (data, arguments.shrink, sequences)))
    print(f"\n| Sequences | Peak memory at r = {MEMORY_LOOPS} | Ratio |", "|---" * 3 + "|", sep="\n")
    for sequences, peak in zip(counts, peaks, strict=True):
        print(f"| {sequences} | {peak:.0f} MB | {peak / peaks[0]:.2f}× |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shrink", type=int, choices=(1, 2, 4, 8), default=8, help="1 is the real Qwen 4x7")
    parser.add_argument("--loops", type=int, default=21)
    parser.add_argument("--seq-len", type=int, default=256, help="the paper's is 2048")
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    compare_speed(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        compare_memory(arguments, Path(scratch))


if __name__ == "__main__":
    main()
