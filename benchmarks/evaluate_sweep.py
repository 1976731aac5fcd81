"""Looped's scorer beside stock lm-evaluation-harness, on the same weights. docs/evaluation.md gives the method.

python -m benchmarks.evaluate_sweep --task-data DIR             # speed and memory
python -m benchmarks.evaluate_sweep --task-data DIR --scores    # both tools' scores for SmolLM2-135M
"""

import argparse
import json
import logging
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch
from huggingface_hub import hf_hub_download
from lm_eval.models.huggingface import HFLM

from data_prep import load_tokenizer
from looped_common.progress import note
from pipeline import LoopedLM, ModelConfig
from pipeline.convert.importing import import_model
from pipeline.devices import Ranks
from pipeline.evaluate import TASKS, EvalRequest, evaluate
from pipeline.evaluate.catalog import BBH_DEFAULT, HARNESS_FILES
from pipeline.evaluate.queries import Encoder
from pipeline.evaluate.results import EncodedTask
from pipeline.evaluate.scorer import Scorer
from pipeline.evaluate.sources import find_definitions
from pipeline.evaluate.tasks import load_tasks
from pipeline.evaluate.work import Store, complete
from tests.evaluate.stock import stock_results, stock_tasks, unrolled_lm

EOS, HORIZON, SWEEP = "<|endoftext|>", 7, range(1, 22)
SMOLLM = "HuggingFaceTB/SmolLM2-135M"


def make_model(shrink: int, folder: Path) -> LoopedLM:
    """Qwen 4x7 with its widths and vocabulary divided alike, which keeps the head's share of the work."""
    full = ModelConfig(family="qwen", layout="4x7")
    keys = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
    config = ModelConfig(family="qwen", layout="4x7", **{key: getattr(full, key) // shrink for key in keys})
    # GPT-2's tokenizer, with as many of its first merges as the vocabulary has room for.
    tokenizer = json.loads(Path(hf_hub_download("openai-community/gpt2", "tokenizer.json")).read_bytes())
    bpe, last = tokenizer["model"], min(config.vocab_size, len(tokenizer["model"]["vocab"])) - 1
    bpe["vocab"] = {token: index for token, index in bpe["vocab"].items() if index < last} | {EOS: last}
    bpe["merges"] = bpe["merges"][: last - 256]
    tokenizer["added_tokens"][0]["id"] = last
    folder.mkdir()
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    torch.manual_seed(0)
    model = LoopedLM(config).eval()
    model.save(folder, tokenizer=folder / "tokenizer.json", eos_token=EOS)
    return model


def sample_tasks(source: Path, every: int, folder: Path) -> list[str]:
    """Every `every`th item of all the tasks end to end, so that each weighs what it does in a full run."""
    names, start = [], every // 2
    for name in (*TASKS[:-1], *(f"bbh/{subtask}" for subtask in BBH_DEFAULT)):
        lines = (source / f"{name}.jsonl").read_bytes().splitlines(keepends=True)
        if kept := lines[start::every]:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / f"{name}.jsonl").write_bytes(b"".join(kept))
            names.append(name)
        start = (start - len(lines)) % every
    return names


def options_for(names: Sequence[str]) -> dict[str, Any]:
    subtasks = [name.removeprefix("bbh/") for name in names if name.startswith("bbh/")]
    return {"tasks": list(dict.fromkeys(name.split("/")[0] for name in names)), "bbh_subtasks": subtasks or BBH_DEFAULT}


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


class Contest:
    """Both tools, timed from the text of the prompts to each choice's log-probability."""

    def __init__(self, model: LoopedLM, names: Sequence[str], scratch: Path) -> None:
        self.model, self.scratch = model, scratch
        self.tasks = load_tasks(find_definitions(*options_for(names).values()), scratch / "tasks", None)
        self.encoder = Encoder(load_tokenizer(scratch / "model"), EOS, model.config.context_length)
        self.requests = []
        for task in stock_tasks([task.name for task in self.tasks], scratch / "tasks", scratch).values():
            task.build_all_requests()
            self.requests += task.instances
        self.batch_size = self.best_batch_size()

    def best_batch_size(self) -> int:
        """Doubles the harness's batch until it is clearly past its fastest."""
        self.stock(1, 1)  # so that the first trial does not pay for warming up
        trials: dict[int, float] = {}
        for size in (2**power for power in range(len(self.requests).bit_length() + 1)):
            trials[size] = self.stock(HORIZON, size)[0]
            note(f"lm-eval with batches of {size}: {trials[size]:.1f} s")
            if trials[size] > 1.15 * min(trials.values()):
                break
        return min(trials, key=trials.__getitem__)

    def stock(self, loops: int, batch_size: int) -> tuple[float, list[float]]:
        lm = unrolled_lm(self.model, loops, self.scratch / "model" / "tokenizer.json", EOS, batch_size)
        seconds, results = timed(partial(lm.loglikelihood, self.requests, disable_tqdm=True))
        return seconds, [logprob for logprob, _ in results]

    def looped(self, loop_counts: Sequence[int]) -> list[np.ndarray]:
        encoded, scorer = [EncodedTask(task, self.encoder) for task in self.tasks], Scorer(self.model, "fp32")
        store = Store(Path(tempfile.mkdtemp(dir=self.scratch)), "")
        results = complete([p for task in encoded for p in task.pieces(scorer)], loop_counts, store, Ranks.join())
        tables = [[task.tabulate(results, loops) for task in encoded] for loops in loop_counts]
        return [np.concatenate([t["logprobs"].combine_chunks().values for t in row]) for row in tables]

    def row(self, label: str, loop_counts: Sequence[int], repeats: int) -> str:
        stock_times, our_times = [], []
        for _ in range(repeats):
            times, expected = zip(*(self.stock(loops, self.batch_size) for loops in loop_counts), strict=True)
            seconds, found = timed(partial(self.looped, loop_counts))
            stock_times.append(sum(times))
            our_times.append(seconds)
        theirs, ours, gap = min(stock_times), min(our_times), np.abs(np.subtract(found, expected)).max()
        items = sum(len(task.items) for task in self.tasks)
        return (
            f"| {label} | {items} | {theirs:.1f} s (batch {self.batch_size}) | {ours:.1f} s "
            f"| {theirs / ours:.1f}× | {gap:.0e} |"
        )


def peak_megabytes(request: EvalRequest) -> float:
    """Of the GPU if there is one, and otherwise of the process."""
    evaluate(request)
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**20
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def compare_speed(arguments: argparse.Namespace, scratch: Path) -> None:
    model = make_model(arguments.shrink, scratch / "model").to(Ranks.join().device)
    names = sample_tasks(arguments.task_data, arguments.every, scratch / "tasks")
    eleven, eight = Contest(model, names, scratch), Contest(model, [n for n in names if n in HARNESS_FILES], scratch)
    rows = [
        eleven.row("Eleven tasks, r = 1…21", SWEEP, repeats=1),
        eleven.row("Eleven tasks, r = 7", [HORIZON], repeats=2),
        eight.row("The harness's eight, r = 7", [HORIZON], repeats=2),
    ]
    peaks = []
    for loops in ("21", "1-21"):
        paths = {"model": scratch / "model", "task_data": scratch / "tasks", "out": scratch / loops}
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            peaks.append(pool.apply(peak_megabytes, [EvalRequest(loops=loops, **paths, **options_for(names))]))
    print("| Work | Items | lm-eval | Looped | Speed-up | Largest log-probability gap |", "|---" * 6 + "|", sep="\n")
    print(*rows, sep="\n")
    alone, sweep = peaks
    print(f"\nPeak memory: {alone:.0f} MB at r = 21 alone, and {sweep:.0f} MB ({sweep / alone:.2f}×) at r = 1…21.")


def compare_scores(arguments: argparse.Namespace, scratch: Path) -> None:
    names = ["openbookqa", "winogrande"]
    import_model(SMOLLM, scratch / "model")
    paths = {"model": scratch / "model", "task_data": arguments.task_data, "out": scratch / "out"}
    ours = {(s.task, s.metric): s for s in evaluate(EvalRequest(tasks=names, precision="fp32", **paths))}
    lm = HFLM(SMOLLM, dtype="float32", batch_size=32, device=str(Ranks.join().device))
    print("| Task | Items | Metric | lm-eval | Looped | Largest log-probability gap |", "|---" * 6 + "|", sep="\n")
    for name, (metrics, logprobs) in stock_results(lm, stock_tasks(names, arguments.task_data, scratch)).items():
        found = pq.read_table(scratch / "out" / "items.parquet", filters=[("task", "=", name)])["logprobs"].to_pylist()
        gap = np.abs(np.concatenate(found) - np.concatenate(logprobs)).max()
        for metric, value in metrics.items():
            score = ours[name, metric]
            print(f"| {name} | {score.n:,} | {metric} | {100 * value:.2f} | {100 * score.value:.2f} | {gap:.0e} |")


def main() -> None:
    test_data = os.environ.get("LOOPED_TEST_DATA")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--task-data", type=Path, default=test_data and Path(test_data, "tasks"), required=not test_data
    )
    parser.add_argument("--shrink", type=int, choices=(1, 2, 4, 8), default=8, help="1 is the real Qwen 4x7")
    parser.add_argument("--every", type=int, default=1500, help="score one item in this many")
    parser.add_argument("--scores", action="store_true", help="compare full OpenBookQA and WinoGrande scores")
    arguments = parser.parse_args()
    arguments.task_data = arguments.task_data.resolve()
    logging.getLogger("lm_eval").setLevel(logging.ERROR)  # it warns of every model that it is handed ready-made
    with tempfile.TemporaryDirectory() as scratch:
        (compare_scores if arguments.scores else compare_speed)(arguments, Path(scratch))


if __name__ == "__main__":
    main()
