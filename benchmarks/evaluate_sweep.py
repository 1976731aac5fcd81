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
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch
from huggingface_hub import hf_hub_download
from lm_eval.models.huggingface import HFLM

from data_prep import Vocabulary
from looped_common.progress import note
from pipeline import LoopedLM, ModelConfig
from pipeline.convert.importing import import_model
from pipeline.evaluate import TASKS, EvalRequest, evaluate
from pipeline.evaluate.catalog import BBH_DEFAULT
from pipeline.evaluate.lookup import find_definitions
from pipeline.evaluate.queries import Encoder
from pipeline.evaluate.request import FEWSHOT_SEED
from pipeline.evaluate.scorer import Scorer
from pipeline.evaluate.task_requests import HarnessRequests
from pipeline.evaluate.tasks import load_tasks
from pipeline.evaluate.work import Store, complete
from pipeline.generate.casting import join_projections
from pipeline.runtime.devices import Ranks
from tests.evaluate.samples import read_rows, short_gsm8k, write_rows
from tests.evaluate.stock import stock_results, stock_tasks, unrolled_lm

EOS, SWEEP, FOUR_COUNTS, ANSWER_TOKENS = "<|endoftext|>", range(1, 22), (4, 7, 14, 21), 32
WORK = ("eleven", "shots", "answers", "memory")
SMOLLM = "HuggingFaceTB/SmolLM2-135M"


def make_model(shrink: int, folder: Path) -> LoopedLM:
    """Qwen 4x7 with its widths and vocabulary divided alike, which keeps the head's share of the work."""
    full = ModelConfig(family="qwen", layout="4x7")
    keys = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
    config = ModelConfig(family="qwen", layout="4x7", **{key: max(getattr(full, key) // shrink, 1) for key in keys})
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


def sample_tasks(source: Path, items: int, folder: Path) -> list[str]:
    """Evenly spaced items of all the tasks end to end, so that each weighs what it does in a full run."""
    every_task = (*TASKS[:-1], *(f"bbh/{subtask}" for subtask in BBH_DEFAULT))
    rows = {name: (source / f"{name}.jsonl").read_bytes().splitlines(keepends=True) for name in every_task}
    every = max(sum(map(len, rows.values())) // items, 1)
    names, start = [], every // 2
    for name, lines in rows.items():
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
    """Both tools, timed from the text of the prompts to each choice's log-probability, or to the answer's text."""

    def __init__(self, model: LoopedLM, names: Sequence[str], data: Path, shots: int | None = None) -> None:
        self.model, self.scratch = model, data.parent
        definitions = find_definitions(*options_for(names).values() if len(names) > 1 else (names, ()), shots)
        self.tasks = load_tasks(definitions, data, None, FEWSHOT_SEED)
        self.encoder = Encoder(Vocabulary.open(self.scratch / "model"), model.config.context_length)
        self.requests = []
        changes = {} if shots is None else {"num_fewshot": shots, "fewshot_split": "train" if shots else None}
        for task in stock_tasks(names, data, self.scratch, **changes).values():
            task.set_fewshot_seed(FEWSHOT_SEED)
            task.build_all_requests()
            self.requests += task.instances
        self.generates = self.requests[0].request_type == "generate_until"
        self.batch_size = self.best_batch_size()

    def best_batch_size(self) -> int:
        """Doubles the harness's batch until it is clearly past its fastest."""
        some = self.requests[:: max(len(self.requests) // 128, 1)]
        self.stock(1, 1, some[:8])  # so that the first trial does not pay for warming up
        trials: dict[int, float] = {}
        for size in (2**power for power in range(len(some).bit_length() + 1)):
            trials[size] = self.stock(4, size, some)[0]
            note(f"lm-eval with batches of {size}: {trials[size]:.1f} s")
            if trials[size] > 1.15 * min(trials.values()):
                break
        return min(trials, key=trials.__getitem__)

    def stock(self, loops: int, batch_size: int, requests: Sequence[Any]) -> tuple[float, list[Any]]:
        lm = unrolled_lm(self.model, loops, self.scratch / "model" / "tokenizer.json", EOS, batch_size)
        seconds, results = timed(partial(getattr(lm, requests[0].request_type), requests, disable_tqdm=True))
        return seconds, results if self.generates else [logprob for logprob, _ in results]

    def looped(self, model: LoopedLM, loop_counts: Sequence[int]) -> list[list[Any]]:
        asked = [HarnessRequests(task, self.encoder) for task in self.tasks]
        scorer = Scorer(join_projections(deepcopy(model), "fp32"), "fp32")  # as `looped eval` does
        store = Store(Path(tempfile.mkdtemp(dir=self.scratch)), "")
        results = complete([unit for each in asked for unit in each.work(scorer)], loop_counts, store, Ranks.join())
        graded = [[each.grade(results, loops).columns for each in asked] for loops in loop_counts]
        if self.generates:
            return [[text for each in row for text in each["text"]] for row in graded]
        return [[logprob for each in row for logprob in each["logprobs"].values.to_pylist()] for row in graded]

    def rows(self, models: Mapping[str, LoopedLM], loop_counts: Sequence[int]) -> Iterator[str]:
        """The models compute the same, so the peer is run once for all."""
        times, expected = zip(*(self.stock(r, self.batch_size, self.requests) for r in loop_counts), strict=True)
        for label, model in models.items():
            ours, found = timed(partial(self.looped, model, loop_counts))
            if self.generates:
                agreement = f"{np.mean(np.array(found) == np.array(expected)):.1%} of texts"
            else:
                agreement = f"within {np.abs(np.subtract(found, expected)).max():.0e}"
            items, theirs = sum(len(task.items) for task in self.tasks), sum(times)
            yield (
                f"| {label} | {items} | {theirs:.0f} s (batch {self.batch_size}) | {ours:.1f} s "
                f"| {theirs / ours:.1f}× | {agreement} |"
            )


def with_idle_gates(model: LoopedLM) -> LoopedLM:
    """Time-conditioned, with gates that are still 1: it costs what a trained one does, and scores as `model`."""
    gated = LoopedLM(replace(model.config, time="branch_gate")).eval()
    gated.load_state_dict(model.state_dict(), strict=False)
    return gated.to(model.embed_tokens.weight.device)


def peak_megabytes(request: EvalRequest) -> float:
    """Of the GPU if there is one, and otherwise of the process."""
    evaluate(request)
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**20
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def compare_speed(arguments: argparse.Namespace, scratch: Path) -> Iterator[str]:
    model, items = make_model(arguments.shrink, scratch / "model").to(Ranks.join().device), arguments.items
    names, more = sample_tasks(arguments.task_data, items, scratch / "tasks"), scratch / "more"
    yield "| Work | Items | lm-eval | Looped | Speed-up | Agreement |\n" + "|---" * 6 + "|"
    if "eleven" in arguments.work:
        models = {"Eleven tasks, r = 1…21": model, "The same, time-conditioned": with_idle_gates(model)}
        yield from Contest(model, names, scratch / "tasks").rows(models, SWEEP)
    if "shots" in arguments.work:
        questions = read_rows(arguments.task_data / "arc_easy.jsonl")
        write_rows(more / "arc_easy.jsonl", questions[:items])
        write_rows(more / "arc_easy.fewshot.jsonl", questions[items:])
        yield from Contest(model, ["arc_easy"], more, shots=5).rows({"5-shot ARC-Easy, r = 1…21": model}, SWEEP)
    if "answers" in arguments.work:
        problems = arguments.task_data.with_name("more-tasks") / "gsm8k-test.jsonl"
        write_rows(more / "gsm8k.jsonl", read_rows(problems)[:items])
        task = short_gsm8k(scratch, ["Question:"], ANSWER_TOKENS)
        yield from Contest(model, [task], more, shots=0).rows({"GSM8K answers, r = 4, 7, 14, 21": model}, FOUR_COUNTS)
    if "memory" in arguments.work:
        for loops in ("21", "1-21"):
            paths = {"model": scratch / "model", "task_data": scratch / "tasks", "out": scratch / loops}
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                peak = pool.apply(peak_megabytes, [EvalRequest(loops=loops, **paths, **options_for(names))])
            yield f"Peak memory at r = {loops}: {peak:.0f} MB"


def compare_scores(arguments: argparse.Namespace, scratch: Path) -> Iterator[str]:
    names = ["openbookqa", "winogrande"]
    import_model(SMOLLM, scratch / "model")
    paths = {"model": scratch / "model", "task_data": arguments.task_data, "out": scratch / "out"}
    ours = {(s.task, s.metric): s for s in evaluate(EvalRequest(tasks=names, precision="fp32", **paths))}
    lm = HFLM(SMOLLM, dtype="float32", batch_size=32, device=str(Ranks.join().device))
    yield "| Task | Items | Metric | lm-eval | Looped | Largest log-probability gap |\n" + "|---" * 6 + "|"
    for name, (metrics, logprobs) in stock_results(lm, stock_tasks(names, arguments.task_data, scratch)).items():
        found = pq.read_table(scratch / "out" / "items.parquet", filters=[("task", "=", name)])["logprobs"].to_pylist()
        gap = np.abs(np.concatenate(found) - np.concatenate(logprobs)).max()
        for metric, value in metrics.items():
            score = ours[name, metric]
            yield f"| {name} | {score.n:,} | {metric} | {100 * value:.2f} | {100 * score.value:.2f} | {gap:.0e} |"


def main() -> None:
    test_data = os.environ.get("LOOPED_TEST_DATA")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--task-data", type=Path, default=test_data and Path(test_data, "tasks"), required=not test_data
    )
    parser.add_argument("--shrink", type=int, choices=(1, 2, 4, 8, 16), default=16, help="1 is the real Qwen 4x7")
    parser.add_argument("--items", type=int, default=200, help="in each row")
    parser.add_argument("--work", nargs="+", choices=WORK, default=WORK)
    parser.add_argument("--scores", action="store_true", help="compare full OpenBookQA and WinoGrande scores")
    arguments = parser.parse_args()
    arguments.task_data = arguments.task_data.resolve()
    logging.getLogger("lm_eval").setLevel(logging.ERROR)  # it warns of every model that it is handed ready-made
    with tempfile.TemporaryDirectory() as scratch:
        for line in (compare_scores if arguments.scores else compare_speed)(arguments, Path(scratch)):
            print(line, flush=True)


if __name__ == "__main__":
    main()
