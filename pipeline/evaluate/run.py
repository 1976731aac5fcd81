"""An evaluation from start to end: check everything, score what is missing, write the results."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from data_prep import load_tokenizer, tokenizer_hash
from looped_common.errors import UserError
from looped_common.files import atomic_file, sha256_json, write_json
from looped_common.lock import WriterLock
from looped_common.progress import note, warn
from pipeline.devices import Ranks, resolve_precision
from pipeline.evaluate.display import draw_curves, missing_tasks
from pipeline.evaluate.queries import Encoder, Task
from pipeline.evaluate.request import EvalRequest, hash_inputs
from pipeline.evaluate.results import ITEM_SCHEMA, EncodedTask, Validation, summarize
from pipeline.evaluate.scorer import Scorer
from pipeline.evaluate.work import ByLoops, Store, complete
from pipeline.heldout import default_loop_counts, open_heldout
from pipeline.model import ModelFolder, load_model
from pipeline.runs.freshness import check_unchanged, identify_weights, make_output_folder
from pipeline.runs.scores import CURVES, FORMAT_VERSION, ITEMS, RECORD, SCORES, SEQUENCES, Score, write_scores

WORK, LOCK = "work", ".lock"


@dataclass(frozen=True)
class Plan:
    model: ModelFolder
    encoder: Encoder
    loop_counts: tuple[int, ...]
    validation: Validation | None
    tasks: list[Task]


def make_plan(request: EvalRequest) -> Plan:
    """Read all the input but the weights, so that anything wrong with it shows before any scoring."""
    model = ModelFolder.open(request.model)
    encoder = Encoder(load_tokenizer(model.tokenizer), model.eos_token, model.config.context_length)
    loop_counts = request.loops or tuple(default_loop_counts(model.config.shape))
    validation = None
    if request.data is not None:
        validation = Validation(open_heldout(request.data, model), request.sequences or request.limit)
    elif request.sequences is not None:
        raise UserError("--sequences: counts validation sequences, so it needs --data")
    tasks = _load_tasks(request) if request.task_names else []
    make_output_folder(request.out)
    return Plan(model, encoder, loop_counts, validation, tasks)


def _load_tasks(request: EvalRequest) -> list[Task]:
    # lm_eval takes seconds to import, and the validation loss does not need it.
    from pipeline.evaluate.sources import find_definitions
    from pipeline.evaluate.tasks import load_tasks

    tasks = load_tasks(find_definitions(request.task_names, request.bbh_subtasks), request.task_data, request.limit)
    if request.headline != "auto":
        return [replace(task, headline=request.headline) for task in tasks]
    if len({task.headline for task in tasks if task.name.startswith("bbh/")}) > 1:
        raise UserError("the BBH subtasks differ in their headline metric; choose one with --headline")
    return tasks


def run(request: EvalRequest) -> list[Score]:
    ranks = Ranks.join()
    plan = make_plan(request)
    # Two evaluations writing at once would leave one's record vouching for the other's scores.
    with WriterLock(request.out / LOCK) if ranks.is_main else nullcontext():
        return _run(request, plan, ranks)


def _run(request: EvalRequest, plan: Plan, ranks: Ranks) -> list[Score]:
    config = plan.model.config
    if ranks.is_main and plan.validation and plan.validation.length > config.context_length:
        warn(f"{request.data}: its sequences are longer than the model's context, {config.context_length} tokens")
    record = _describe(request, plan, resolve_precision(request.precision, ranks.device))
    scorer = Scorer(load_model(plan.model.path, ranks.device), request.precision, request.batch_tokens)
    check_unchanged(plan.model.weights, record)

    identity = [record[key] for key in ("format_version", "weights_sha256", "tokenizer_hash", "precision")]
    store = Store(request.out / WORK, sha256_json([identity, config.as_dict()]))
    if plan.tasks and ranks.is_main:
        note(f"Tokenizing {sum(len(task.items) for task in plan.tasks):,} items")
    encoded = [EncodedTask(task, plan.encoder) for task in plan.tasks]
    pieces = [piece for task in encoded for piece in task.pieces(scorer)]
    pieces += plan.validation.pieces(scorer) if plan.validation else []
    results = complete(pieces, plan.loop_counts, store, ranks)
    return _write(request.out, plan, encoded, results, record) if ranks.is_main else []


def _describe(request: EvalRequest, plan: Plan, precision: str) -> dict[str, Any]:
    model = plan.model
    hashes = {task.name: task.sha256 for task in plan.tasks}
    return {
        "format_version": FORMAT_VERSION,
        "model": str(model.path.resolve()),
        **identify_weights(model.weights),
        "tokenizer_hash": tokenizer_hash(model.tokenizer),
        "lineage": model.lineage,
        "layout": model.config.layout,
        "loops": plan.loop_counts,
        "tasks": list(hashes),
        "limit": request.limit,
        "sequences": plan.validation.count if plan.validation else None,
        "headline": request.headline,
        "precision": precision,
        "task_hashes": hashes,
        "prompt_hashes": {task.name: task.prompt_hash() for task in plan.tasks},
        "data_fingerprint": plan.validation.fingerprint if plan.validation else None,
        "inputs_sha256": hash_inputs(request, model.path, hashes),
    }


def _write(
    out: Path, plan: Plan, encoded: Sequence[EncodedTask], results: Mapping[str, ByLoops], record: dict[str, Any]
) -> list[Score]:
    # An earlier evaluation's files must not pass for this one's.
    for name in (RECORD, SCORES, ITEMS, SEQUENCES, CURVES):
        (out / name).unlink(missing_ok=True)
    layout = plan.model.config.shape
    scores: list[Score] = []
    if plan.validation:
        table, scores = plan.validation.tabulate(results, plan.loop_counts, layout)
        with atomic_file(out / SEQUENCES) as temporary:
            pq.write_table(table, temporary)
    if plan.tasks:
        with atomic_file(out / ITEMS) as temporary, pq.ParquetWriter(temporary, ITEM_SCHEMA) as writer:
            for loops in plan.loop_counts:
                tables = {each.task.name: each.tabulate(results, loops) for each in encoded}
                writer.write_table(pa.concat_tables(tables.values()))
                scores += summarize(plan.tasks, tables, loops, layout)
    write_scores(out, scores)
    draw_curves(scores, layout.loops, out / CURVES)
    outcome = {
        "partial": any(score.partial for score in scores),
        "missing_tasks": missing_tasks(scores),
        "files": [name for name in (SCORES, ITEMS, SEQUENCES, CURVES) if (out / name).is_file()],
    }
    write_json(out / RECORD, record | outcome)
    return scores
