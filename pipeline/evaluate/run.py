"""An evaluation from start to end: check everything, score what is missing, write the results."""

import tempfile
from dataclasses import asdict, dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from data_prep import tokenizer_hash
from looped_common.errors import UserError
from looped_common.files import atomic_file, sha256_file, sha256_json, write_json
from looped_common.progress import warn
from pipeline.evaluate.curves import draw_curves
from pipeline.evaluate.display import missing_tasks
from pipeline.evaluate.record import FORMAT_VERSION, RECORD, hash_inputs, stamp
from pipeline.evaluate.request import MAX_LOOPS, EvalRequest
from pipeline.evaluate.scorer import Scorer
from pipeline.evaluate.scores import SCORES, Score, write_scores
from pipeline.evaluate.validation import Validation
from pipeline.evaluate.work import Store, complete
from pipeline.model import ModelFolder, load_model
from pipeline.runtime.heldout import open_heldout
from pipeline.runtime.precision import resolve_precision
from pipeline.runtime.ranks import Ranks

ITEMS, SEQUENCES, CURVES, WORK = "items.parquet", "validation.parquet", "curves.png", "work"


@dataclass(frozen=True)
class Plan:
    model: ModelFolder
    loop_counts: tuple[int, ...]
    validation: Validation | None
    tasks: list[Any]


def make_plan(request: EvalRequest) -> Plan:
    """Read all the input but the weights, so that anything wrong with it shows before any scoring."""
    model = ModelFolder.open(request.model)
    horizon = model.config.shape.loops
    loop_counts = request.loops or tuple(range(1, 2 if horizon == 1 else min(3 * horizon, MAX_LOOPS) + 1))
    validation = None
    if request.data is not None:
        validation = Validation(open_heldout(request.data, model), request.sequences or request.limit)
    elif request.sequences is not None:
        raise UserError("--sequences: counts validation sequences, so it needs --data")
    tasks: list[Any] = []
    if request.task_names:
        raise UserError("this version computes only the validation loss; give --data alone")
    try:
        request.out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=request.out).close()
    except OSError as error:
        raise UserError(f"{request.out}: cannot be written to ({error.strerror}); choose another --out") from error
    return Plan(model, loop_counts, validation, tasks)


def run(request: EvalRequest) -> list[Score]:
    plan, ranks = make_plan(request), Ranks.join()
    config = plan.model.config
    if ranks.is_main and plan.validation and plan.validation.length > config.context_length:
        warn(f"{request.data}: its sequences are longer than the model's context, {config.context_length} tokens")
    record = _describe(request, plan, resolve_precision(request.precision, ranks.device))
    scorer = Scorer(load_model(plan.model.path, ranks.device), request.precision, request.batch_tokens)
    if stamp(plan.model.weights) != record["weights_stamp"]:
        raise UserError(f"{plan.model.weights}: changed while it was being read; run this again")

    identity = [record[key] for key in ("format_version", "weights_sha256", "tokenizer_hash", "precision")]
    store = Store(request.out / WORK, sha256_json([identity, asdict(config)]))
    parts = [plan.validation, *plan.tasks] if plan.validation else plan.tasks
    results = complete([piece for part in parts for piece in part.pieces(scorer)], plan.loop_counts, store, ranks)
    if not ranks.is_main:
        return []

    tables: dict[str, pa.Table] = {}
    scores: list[Score] = []
    if plan.validation:
        tables[SEQUENCES], scores = plan.validation.tabulate(results, plan.loop_counts, config.shape)
    _write(request, tables, scores, record, config.shape.loops)
    return scores


def _describe(request: EvalRequest, plan: Plan, precision: str) -> dict[str, Any]:
    model = plan.model
    return {
        "format_version": FORMAT_VERSION,
        "model": str(model.path.resolve()),
        "weights_stamp": stamp(model.weights),
        "weights_sha256": sha256_file(model.weights),
        "tokenizer_hash": tokenizer_hash(model.tokenizer),
        "lineage": model.lineage,
        "layout": model.config.layout,
        "loops": plan.loop_counts,
        "tasks": [task.name for task in plan.tasks],
        "limit": request.limit,
        "sequences": plan.validation.count if plan.validation else None,
        "headline": request.headline,
        "precision": precision,
        "task_hashes": {task.name: task.sha256 for task in plan.tasks},
        "data_fingerprint": plan.validation.fingerprint if plan.validation else None,
        "inputs_sha256": hash_inputs(request, model.path, [task.name for task in plan.tasks]),
    }


def _write(
    request: EvalRequest, tables: dict[str, pa.Table], scores: list[Score], record: dict[str, Any], horizon: int
) -> None:
    # An earlier evaluation's files must not pass for this one's.
    for name in (RECORD, ITEMS, SEQUENCES):
        (request.out / name).unlink(missing_ok=True)
    for name, table in tables.items():
        with atomic_file(request.out / name) as temporary:
            pq.write_table(table, temporary, compression="zstd")
    write_scores(request.out, scores)
    draw_curves(scores, horizon, request.out / CURVES)
    outcome = {
        "partial": any(score.partial for score in scores),
        "missing_tasks": missing_tasks(scores),
        "files": [SCORES, *tables, CURVES],
    }
    write_json(request.out / RECORD, record | outcome)
