"""An evaluation from start to end: check everything, score what is missing, write the results."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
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
from pipeline.evaluate.display import draw_checkpoints, draw_curves, missing_tasks
from pipeline.evaluate.exams import Exam, HarnessExam, Results, TextExam
from pipeline.evaluate.queries import Encoder
from pipeline.evaluate.request import EvalRequest, hash_inputs, read_documents, split_by_checkpoint
from pipeline.evaluate.results import group_weights, item_schema, summarize
from pipeline.evaluate.scorer import Scorer
from pipeline.evaluate.validation import Validation
from pipeline.evaluate.work import Store, complete
from pipeline.heldout import default_loop_counts, open_heldout, open_model
from pipeline.model import ModelFolder, load_model
from pipeline.runs.freshness import LOCK, check_unchanged, finished_record, identify_weights, make_output_folder
from pipeline.runs.scores import (
    CHECKPOINT_CURVES,
    CHECKPOINT_SCORES,
    CURVES,
    FORMAT_VERSION,
    ITEMS,
    RECORD,
    SCORES,
    SEQUENCES,
    CheckpointScore,
    Score,
    read_scores,
    write_scores,
)

WORK = "work"
_RESULTS = (SCORES, ITEMS, SEQUENCES, CURVES, CHECKPOINT_SCORES, CHECKPOINT_CURVES)
# What two checkpoints' records must agree in to stand on one curve.
_ON_ONE_CURVE = ("loops", "sequences", "headline", "precision", "prompt_hashes", "data_fingerprint")


@dataclass(frozen=True)
class Plan:
    requests: list[EvalRequest]  # one for each model to score
    loop_counts: tuple[int, ...]
    validation: Validation | None
    exams: list[Exam]
    caveats: list[str]


def make_plan(request: EvalRequest, checks_out: bool = True) -> Plan:
    """Read all the input but the weights, so that anything wrong with it shows before any scoring."""
    requests = split_by_checkpoint(request)
    model = open_model(requests[-1].model)
    end_tokens = model.lineage.get("end_tokens", ())
    encoder = Encoder(load_tokenizer(model.tokenizer), model.eos_token, model.config.context_length, end_tokens)
    validation, caveats = None, []
    if request.data is not None:
        validation = Validation(open_heldout(request.data, model), request.sequences or request.limit)
        if validation.length > encoder.context_length:
            caveats.append(
                f"{request.data}: its sequences are longer than the model's context, {encoder.context_length} tokens"
            )
    elif request.sequences is not None:
        raise UserError("--sequences: counts validation sequences, so it needs --data")
    exams: list[Exam] = [TextExam(*read_documents(request), encoder)] if request.text else []
    if request.task_names:
        exams = [*_harness_exams(request, encoder, caveats), *exams]
    elif request.num_fewshot:
        raise UserError("--num-fewshot: puts examples before a task's items, so it needs --tasks")
    names = [exam.task.name for exam in exams]
    if clash := next((name for name in names if names.count(name) > 1), None):
        raise UserError(f"--tasks: '{clash}' is also the name of what --text or --data scores; rename the task")
    if checks_out:
        make_output_folder(request.out)
    return Plan(requests, request.loops or tuple(default_loop_counts(model.config.shape)), validation, exams, caveats)


def _harness_exams(request: EvalRequest, encoder: Encoder, caveats: list[str]) -> list[HarnessExam]:
    # lm_eval takes seconds to import, and the validation loss does not need it.
    from pipeline.evaluate.lookup import find_definitions
    from pipeline.evaluate.tasks import find_caveats, load_tasks

    definitions = find_definitions(request.task_names, request.bbh_subtasks, request.num_fewshot)
    tasks = load_tasks(definitions, request.task_data, request.limit, request.fewshot_seed)
    caveats += find_caveats(definitions, tasks, request.num_fewshot)
    if (chosen := request.headline) != "auto":
        tasks = [replace(t, headline=chosen) if t.is_plain_choice or chosen in t.declared else t for t in tasks]
    if len({task.headline for task in tasks if task.name.startswith("bbh/")}) > 1:
        raise UserError("the BBH subtasks differ in their headline metric; choose one with --headline")
    return [HarnessExam(task, encoder) for task in tasks]


def run(request: EvalRequest) -> list[Score]:
    ranks = Ranks.join()
    # Rank 0 makes the folders, and the others first look once they exist: NFS would remember that they did not.
    plan = make_plan(request, checks_out=ranks.is_main)
    with WriterLock(request.out / LOCK) if ranks.is_main else nullcontext():
        if ranks.is_main:
            (request.out / WORK).mkdir(exist_ok=True)
            for caveat in plan.caveats:
                warn(caveat)
            if plan.exams:
                note(f"Tokenizing {sum(len(exam.task.items) for exam in plan.exams):,} items")
        for each in plan.requests:
            if request.checkpoints and ranks.is_main:
                note(f"Scoring {each.model}")
            scores = _evaluate(each, plan, request.out / WORK, ranks)
        return scores


def _evaluate(request: EvalRequest, plan: Plan, work: Path, ranks: Ranks) -> list[Score]:
    model = open_model(request.model)
    record = _describe(request, model, plan, resolve_precision(request.precision, ranks.device))
    scorer = Scorer(load_model(model.path, ranks.device), request.precision, request.batch_tokens)
    check_unchanged(model.weights, record)

    identity = [record[key] for key in ("format_version", "weights_sha256", "tokenizer_hash", "precision")]
    store = Store(work, sha256_json([identity, model.config.as_dict()]), request.force)
    pieces = [piece for exam in plan.exams for piece in exam.pieces(scorer)]
    pieces += plan.validation.pieces(scorer) if plan.validation else []
    results = complete(pieces, plan.loop_counts, store, ranks)
    return _write(request, model, plan, results, record) if ranks.is_main else []


def _describe(request: EvalRequest, model: ModelFolder, plan: Plan, precision: str) -> dict[str, Any]:
    tasks = [exam.task for exam in plan.exams]
    shots = {exam.task.name: exam.task.shots for exam in plan.exams if isinstance(exam, HarnessExam)}
    return {
        "format_version": FORMAT_VERSION,
        "model": str(model.path.resolve()),
        **identify_weights(model.weights),
        "tokenizer_hash": tokenizer_hash(model.tokenizer),
        "lineage": model.lineage,
        "layout": model.config.layout,
        "loops": list(plan.loop_counts),
        "tasks": [task.name for task in tasks],
        "shots": shots,
        "limit": request.limit,
        "sequences": plan.validation.count if plan.validation else None,
        "headline": request.headline,
        "precision": precision,
        "task_hashes": {task.name: task.sha256 for task in tasks},
        "prompt_hashes": {task.name: task.prompt_hash for task in tasks},
        "data_fingerprint": plan.validation.fingerprint if plan.validation else None,
        "inputs_sha256": hash_inputs(request, model.path, shots),
    }


def _write(
    request: EvalRequest, model: ModelFolder, plan: Plan, results: Results, record: dict[str, Any]
) -> list[Score]:
    out, layout = request.out, model.config.shape
    # An earlier evaluation's files must not pass for this one's.
    for name in (RECORD, *_RESULTS):
        (out / name).unlink(missing_ok=True)
    scores: list[Score] = []
    if plan.validation:
        table, scores = plan.validation.tabulate(results, plan.loop_counts, layout)
        with atomic_file(out / SEQUENCES) as temporary:
            pq.write_table(table, temporary)
    if plan.exams:
        schema = item_schema(all(item.chance is not None for exam in plan.exams for item in exam.task.items))
        with atomic_file(out / ITEMS) as temporary, pq.ParquetWriter(temporary, schema) as writer:
            for loops in plan.loop_counts:
                sheets = [exam.mark(results, loops) for exam in plan.exams]
                writer.write_table(pa.concat_tables(sheet.table(loops, schema) for sheet in sheets))
                scores += summarize(sheets, loops, layout)
    write_scores(out, scores)
    draw_curves(scores, layout.loops, out / CURVES)
    if request.checkpoints:
        over_training = _over_training(out, record, scores)
        write_scores(out, over_training, CHECKPOINT_SCORES)
        draw_checkpoints(over_training, layout.loops, out / CHECKPOINT_CURVES)
    averaged = {score.task for score in scores if score.headline}
    groups = group_weights([exam.task for exam in plan.exams])
    outcome = {
        "groups": {group.name: weights for group, weights in groups.items() if group.name in averaged},
        "partial": any(score.partial for score in scores),
        "missing_tasks": missing_tasks(scores),
        "files": [name for name in _RESULTS if (out / name).is_file()],
    }
    write_json(out / RECORD, record | outcome)
    return scores


def _over_training(out: Path, record: dict[str, Any], scores: Sequence[Score]) -> list[CheckpointScore]:
    """These scores and the checkpoints', including those of checkpoints that have been deleted since."""

    def basis(record: dict[str, Any]) -> list[Any]:
        return [record["lineage"].get("run_id"), *(record[key] for key in _ON_ONE_CURVE)]

    found = {}
    for path in out.glob(f"checkpoints/*/{RECORD}"):
        if (earlier := finished_record(path, FORMAT_VERSION)) and basis(earlier) == basis(record):
            found[earlier["lineage"]["step"], earlier["lineage"]["tokens"]] = read_scores(path.parent)
    found[record["lineage"]["step"], record["lineage"]["tokens"]] = list(scores)
    return [
        CheckpointScore(**asdict(score), step=step, tokens=tokens)
        for (step, tokens), own in sorted(found.items())
        for score in own
    ]
