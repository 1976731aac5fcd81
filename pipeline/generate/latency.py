"""What depth costs: the time to the first token, the time for each later one, and the cache's size."""

import platform
import statistics
from dataclasses import asdict, dataclass
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import torch
from pydantic import Field

from looped_common import limits
from looped_common.errors import UserError
from looped_common.lock import WriterLock
from looped_common.progress import Progress
from looped_common.settings import Settings
from looped_common.tables import write_csv
from pipeline.generate.casting import cast_for_decoding
from pipeline.generate.decoding import Decoding, GenerationSettings
from pipeline.generate.text import choose_device
from pipeline.inference.depths import default_loop_counts
from pipeline.inference.loading import load_model, open_model
from pipeline.model import MAX_LOOPS, LoopedLM, ModelFolder
from pipeline.model.cost import as_run
from pipeline.runtime.devices import Precision, resolve_precision
from pipeline.runtime.results import Result, make_output_folder
from pipeline.runtime.weights import check_unchanged, identify_weights

TABLE = "latency.csv"
_PROMPT_TOKENS, _NEW_TOKENS = 512, 32


class LatencyRequest(Settings):
    """docs/generation.md describes each key."""

    model: Path
    out: Path | None = None
    loops: tuple[Annotated[int, Field(ge=1, le=MAX_LOOPS)], ...] | None = Field(default=None, min_length=1)
    prompt_tokens: int | None = Field(default=None, ge=1)
    new_tokens: int | None = Field(default=None, ge=2)
    batch: int = Field(default=1, ge=1, le=limits.LATENCY_BATCH)
    kv_budget: int | None = Field(default=None, ge=1)
    repeats: int = Field(default=3, ge=1)
    device: str | None = None
    precision: Precision = "auto"
    trust_code: bool = False
    allow_changed_code: bool = False


@dataclass(frozen=True)
class Latency:
    """One row of latency.csv. Times are medians over the repeats; `decode_ms` is for one token of every row."""

    loops: int
    depth: int
    prefill_ms: float
    decode_ms: float
    tokens_per_second: float
    cache_bytes: int
    prefill_ms_min: float
    prefill_ms_max: float
    decode_ms_min: float
    decode_ms_max: float
    batch: int
    prompt_tokens: int
    new_tokens: int
    precision: str
    device: str
    kv_budget: int | None = None


def measure_latency(request: LatencyRequest) -> list[Latency]:
    folder = open_model(request.model)
    layout, context = folder.config.shape, folder.config.context_length
    new_tokens = request.new_tokens or max(min(_NEW_TOKENS, context - (request.prompt_tokens or context // 2)), 2)
    prompt_tokens = request.prompt_tokens or max(min(_PROMPT_TOKENS, context - new_tokens), 1)
    if prompt_tokens + new_tokens > context:
        raise UserError(
            f"{prompt_tokens} prompt tokens and {new_tokens} new ones exceed the model's context of {context}; "
            "lower --prompt-tokens or --new-tokens"
        )
    counts = sorted(set(request.loops or default_loop_counts(layout)))
    if request.out is None:
        return _measure(request, folder, counts, prompt_tokens, new_tokens)[0]
    make_output_folder(request.out)
    with WriterLock(request.out / ".latency.lock"):
        if (request.out / TABLE).exists():
            raise UserError(f"{request.out / TABLE}: already exists, and nothing is overwritten; choose another --out")
        rows, record = _measure(request, folder, counts, prompt_tokens, new_tokens)
        Result(request.out, "latency").write(record)
        write_csv(request.out / TABLE, [asdict(row) for row in rows])
    return rows


def _measure(
    request: LatencyRequest, folder: ModelFolder, counts: list[int], prompt_tokens: int, new_tokens: int
) -> tuple[list[Latency], dict[str, Any]]:
    device = choose_device(request.device)
    record = _record(folder, request.repeats)
    model = load_model(folder.path, device, request.trust_code, request.allow_changed_code)
    record["changed_code"] = model.changed_code
    model = cast_for_decoding(model, request.precision)
    check_unchanged(folder.weights, record)
    random = torch.Generator().manual_seed(0)
    prompts = torch.randint(folder.config.vocab_size, (request.batch, prompt_tokens), generator=random).tolist()
    runs: dict[int, list[tuple[float, float, int]]] = {loops: [] for loops in counts}
    with Progress("Loops timed", request.repeats * sum(counts)) as progress:
        _time(model, prompts, counts[-1], new_tokens, request.kv_budget)  # warms up the kernels and the allocator
        # Each repeat visits every count, so that a machine that speeds up or slows down favours none.
        for loops in counts * request.repeats:
            runs[loops].append(_time(model, prompts, loops, new_tokens, request.kv_budget))
            progress.advance(loops)

    rows = []
    for loops, timings in runs.items():
        prefill, decode, sizes = zip(*timings, strict=True)
        rows.append(
            Latency(
                loops=loops,
                depth=as_run(model.config).executed_depth(loops),
                prefill_ms=statistics.median(prefill),
                decode_ms=statistics.median(decode),
                tokens_per_second=1000 * request.batch / statistics.median(decode),
                cache_bytes=sizes[0],
                prefill_ms_min=min(prefill),
                prefill_ms_max=max(prefill),
                decode_ms_min=min(decode),
                decode_ms_max=max(decode),
                batch=request.batch,
                prompt_tokens=prompt_tokens,
                new_tokens=new_tokens,
                precision=resolve_precision(request.precision, device),
                device=_describe(device),
                kv_budget=request.kv_budget,
            )
        )
    return rows, record


def _time(
    model: LoopedLM, prompts: list[list[int]], loops: int, new_tokens: int, kv_budget: int | None
) -> tuple[float, float, int]:
    """Milliseconds to the first token and for each later one, and the cache's bytes, in real greedy generation."""
    decoding = Decoding(model, prompts, GenerationSettings(loops=loops, max_new_tokens=new_tokens, kv_budget=kv_budget))
    start = perf_counter()
    # A token reaches Python only once the device has computed it, so a GPU needs no further synchronising.
    times = [perf_counter() for step in decoding if step.prompt == 0]
    return 1000 * (times[0] - start), 1000 * (times[-1] - times[0]) / (new_tokens - 1), decoding.cache_bytes


def _describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{name} (threads: {torch.get_num_threads()})"


def _record(model: ModelFolder, repeats: int) -> dict[str, Any]:
    return {
        "model": str(model.path.resolve()),
        **identify_weights(model.weights),
        "model_config": model.config.as_dict(),
        "lineage": model.lineage,
        "repeats": repeats,
        "torch": torch.__version__,
    }
