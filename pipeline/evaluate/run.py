"""An evaluation from start to end: check everything, score what is missing, write the results."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from torch import Tensor

from data_prep import load_tokenizer, read_task, tokenizer_hash
from looped_common.errors import UserError
from looped_common.files import atomic_file, is_visible, read_json, sha256_json, write_json
from looped_common.progress import note, warn
from pipeline.devices import Ranks, resolve_precision
from pipeline.evaluate.depths import Exit, has_exit_gate, read_outs
from pipeline.evaluate.display import missing_tasks
from pipeline.evaluate.exams import Exam, GeneratedExam, HarnessExam, Results, TextExam
from pipeline.evaluate.figures import draw_checkpoints, draw_curves, draw_difficulty, draw_exits
from pipeline.evaluate.queries import Encoder
from pipeline.evaluate.request import EXIT_THRESHOLDS, EvalRequest, hash_inputs, read_documents, split_by_checkpoint
from pipeline.evaluate.results import group_weights, item_schema, summarize, summarize_exit
from pipeline.evaluate.scorer import Scorer
from pipeline.evaluate.validation import Validation
from pipeline.evaluate.work import Store, complete
from pipeline.heldout import default_loop_counts, load_measured, open_heldout, open_model
from pipeline.model import Context, Layout, LoopedLM, ModelFolder
from pipeline.model.probe import find_change, take_probe
from pipeline.runs.freshness import claim, finished_record, has_rounded_logits, identify_weights
from pipeline.runs.scores import (
    CHECKPOINT_CURVES,
    CHECKPOINT_SCORES,
    CURVES,
    DIFFICULTY_CURVES,
    EXIT_CURVES,
    EXIT_ITEMS,
    EXIT_SCORES,
    FORMAT_VERSION,
    ITEMS,
    RECORD,
    SCORES,
    SEQUENCES,
    CheckpointScore,
    ExitScore,
    Score,
    read_scores,
    write_scores,
)

WORK = "work"
_RESULTS = (SCORES, ITEMS, SEQUENCES, CURVES, DIFFICULTY_CURVES)
_EXTRAS = (EXIT_SCORES, EXIT_ITEMS, EXIT_CURVES, CHECKPOINT_SCORES, CHECKPOINT_CURVES)
# What two checkpoints' records must agree in to stand on one curve.
_ON_ONE_CURVE = ("loops", "sequences", "headline", "precision", "prompt_hashes", "data_fingerprint")


@dataclass(frozen=True)
class Plan:
    requests: list[EvalRequest]  # one for each model to score
    loop_counts: tuple[int, ...]
    exits: list[Exit]
    validation: Validation | None
    exams: list[Exam]
    caveats: list[str]

    @cached_property
    def schema(self) -> pa.Schema:
        return item_schema(all(item.chance is not None for exam in self.exams for item in exam.task.items))


def make_plan(request: EvalRequest, requests: list[EvalRequest] | None = None) -> Plan:
    """Read all the input but the weights, so that anything wrong with it shows before any scoring."""
    requests = requests or split_by_checkpoint(request)
    model = open_model(requests[-1].model)
    model.load_plugins(request.trust_code)
    tokenizer = load_tokenizer(model.tokenizer)
    end_tokens = [tokenizer.decode([each], skip_special_tokens=False) for each in model.lineage.get("end_tokens", ())]
    encoder = Encoder(tokenizer, model.eos_token, model.config.context_length, end_tokens)
    validation, caveats = None, list[str]()
    exams: list[Exam] = [TextExam(*read_documents(request), encoder)] if request.text else []
    if request.data is not None:
        validation = Validation(open_heldout(request.data, model), request.sequences or request.limit)
        caveats += (f"{request.data}: {caveat}" for caveat in validation.caveats(model))
        if generated := validation.reader.manifest.task:
            exams.append(GeneratedExam(read_task(request.data), generated, request.limit))
    elif request.sequences is not None:
        raise UserError("--sequences: counts validation sequences, so it needs --data")
    if request.task_names:
        exams = [*_harness_exams(request, encoder, caveats), *exams]
    elif request.num_fewshot:
        raise UserError("--num-fewshot: puts examples before a task's items, so it needs --tasks")
    names = [exam.task.name for exam in exams]
    if clash := next((name for name in names if names.count(name) > 1), None):
        raise UserError(f"--tasks: '{clash}' is also the name of what --text or --data scores; rename the task")

    exits = []
    if has_exit_gate(model.config):
        exits = list(map(Exit, EXIT_THRESHOLDS if request.exit_thresholds is None else request.exit_thresholds))
    elif request.exit_thresholds:  # no error, since a study gives all its arms the same options
        caveats.append(f"{model.path}: has no exit gate, so --exit-thresholds does not apply")
    loop_counts = request.loops or tuple(default_loop_counts(model.config.shape))
    return Plan(requests, loop_counts, exits, validation, exams, caveats)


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
    ranks, fresh = Ranks.join(), set[Path]()
    plan = make_plan(request, ranks.from_main(partial(split_by_checkpoint, request)))
    with ExitStack() as held:
        # The other ranks first look for the folders once they exist: NFS would remember that they did not.
        ranks.from_main(partial(claim, request.out, held, WORK))
        if ranks.is_main:
            for caveat in plan.caveats:
                warn(caveat)
            if plan.exams:
                note(f"Preparing {sum(len(exam.task.items) for exam in plan.exams):,} items")
        for each in plan.requests:
            # A run that is still training deletes its older checkpoints.
            if each.out != request.out and not ranks.from_main(each.model.is_dir):
                continue
            if request.checkpoints and ranks.is_main:
                note(f"Scoring {each.model}")
            fresh.add(each.out)
            model = open_model(each.model)
            record = _describe(each, model, plan, resolve_precision(request.precision, ranks.device))
            results, record["changed_code"] = _score(each, model, plan, record, request.out / WORK, ranks)
            scores = _write(each, model, plan, results, record, fresh) if ranks.is_main else []
        return scores


def _score(
    request: EvalRequest, folder: ModelFolder, plan: Plan, record: dict[str, Any], work: Path, ranks: Ranks
) -> tuple[Results, str | None]:
    """All the results, and the model's `changed_code`."""
    model = load_measured(folder, record, request.trust_code, request.allow_changed_code, quiet=not ranks.is_main)
    identity = [record[key] for key in ("format_version", "weights_sha256", "tokenizer_hash", "precision")]
    identity += [record["logits"]] if record["precision"] == "bf16" else []  # earlier work had rounded ones
    key, change = sha256_json([identity, folder.config.as_dict()]), model.changed_code
    if not folder.checks.get("probe"):
        change = ranks.from_main(partial(_change_since_first_scored, model, work / f"{key[:32]}.json"))
    store = Store(work, sha256_json([key, change]) if change else key, request.force)

    scorer = Scorer(model.to(ranks.device), request.precision, request.batch_tokens)
    pieces = [piece for exam in plan.exams for piece in exam.pieces(scorer)]
    pieces += plan.validation.pieces(scorer) if plan.validation else []
    return complete(pieces, [*plan.loop_counts, *plan.exits], store, ranks), model.changed_code


def _change_since_first_scored(model: LoopedLM, path: Path) -> str | None:
    """For a model folder that has no probe: the stored work keeps one instead."""

    def probe(input_ids: Tensor, loops: int, context: Context) -> Tensor:
        (read_out,) = read_outs(model, input_ids, [loops], context)
        return read_out.hidden

    if not is_visible(path):
        write_json(path, take_probe(probe, model.config))
    elif change := find_change(probe, model.config, read_json(path)):
        warn(
            f"the model computes something else than when it was first scored into {path.parent}; that work is not used"
        )
        return change[1]
    return None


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
        "hardest_trained": {task.name: task.hardest_trained for task in tasks if task.hardest_trained is not None},
        "exit_thresholds": [each.threshold for each in plan.exits],
        "limit": request.limit,
        "sequences": plan.validation.count if plan.validation else None,
        "headline": request.headline,
        "precision": precision,
        "logits": "fp32",
        "task_hashes": {task.name: task.sha256 for task in tasks},
        "prompt_hashes": {task.name: task.prompt_hash for task in tasks},
        "data_fingerprint": plan.validation.fingerprint if plan.validation else None,
        "inputs_sha256": hash_inputs(request, model.path, shots),
    }


def _write(
    request: EvalRequest, model: ModelFolder, plan: Plan, results: Results, record: dict[str, Any], fresh: set[Path]
) -> list[Score]:
    """`fresh` has the folders that this command wrote."""
    out, layout = request.out, model.config.shape
    # An earlier evaluation's files must not pass for this one's.
    for name in (RECORD, *_RESULTS, *_EXTRAS):
        (out / name).unlink(missing_ok=True)
    scores: list[Score] = []
    if plan.validation:
        table, scores = plan.validation.tabulate(results, plan.loop_counts, layout)
        with atomic_file(out / SEQUENCES) as temporary:
            pq.write_table(table, temporary)
    if plan.exams:
        with atomic_file(out / ITEMS) as temporary, pq.ParquetWriter(temporary, plan.schema) as writer:
            for loops in plan.loop_counts:
                sheets = [exam.mark(results, loops) for exam in plan.exams]
                writer.write_table(pa.concat_tables(sheet.table(loops, plan.schema) for sheet in sheets))
                scores += summarize(sheets, loops, layout)
    write_scores(out, scores)
    draw_curves(scores, layout.loops, out / CURVES)
    if any(score.kind == "difficulty" for score in scores):
        draw_difficulty(scores, layout.loops, out / DIFFICULTY_CURVES, record["hardest_trained"])
    if plan.exits:
        draw_exits(_write_exits(out, plan, results, layout), scores, out / EXIT_CURVES)
    if request.checkpoints:
        over_training = _over_training(out, record, scores, fresh)
        write_scores(out, over_training, CHECKPOINT_SCORES)
        draw_checkpoints(over_training, layout.loops, out / CHECKPOINT_CURVES)
    averaged = {score.task for score in scores if score.headline}
    groups = group_weights([exam.task for exam in plan.exams])
    outcome = {
        "groups": {group.name: weights for group, weights in groups.items() if group.name in averaged},
        "partial": any(score.partial for score in scores),
        "missing_tasks": missing_tasks(scores),
        "files": [name for name in (*_RESULTS, *_EXTRAS) if (out / name).is_file()],
    }
    write_json(out / RECORD, record | outcome)
    return scores


def _write_exits(out: Path, plan: Plan, results: Results, layout: Layout) -> list[ExitScore]:
    scores, tables = [], []
    for each in plan.exits:
        scores += [plan.validation.score_exit(results, each, layout)] if plan.validation else []
        sheets = [exam.mark(results, each) for exam in plan.exams]
        taken = [exam.loops_taken(results, each) for exam in plan.exams]
        scores += summarize_exit(sheets, taken, each.threshold, layout)
        for sheet, loops in zip(sheets, taken, strict=True):
            table = sheet.table(layout.loops, plan.schema).append_column("mean_loops", pa.array(loops))
            tables.append(table.append_column("threshold", pa.repeat(each.threshold, len(loops))))
    if tables:
        with atomic_file(out / EXIT_ITEMS) as temporary:
            pq.write_table(pa.concat_tables(tables), temporary)
    write_scores(out, scores, EXIT_SCORES)
    return scores


def _over_training(
    out: Path, record: dict[str, Any], scores: Sequence[Score], fresh: set[Path]
) -> list[CheckpointScore]:
    """These scores and the checkpoints', including those of checkpoints that have been deleted since."""

    def basis(record: dict[str, Any]) -> list[Any]:
        return [record["lineage"].get("run_id"), has_rounded_logits(record), *(record[key] for key in _ON_ONE_CURVE)]

    found = {}
    for path in out.glob(f"checkpoints/*/{RECORD}"):
        if (earlier := finished_record(path, FORMAT_VERSION)) and basis(earlier) == basis(record):
            may_be_of_other_code = path.parent not in fresh and (record["changed_code"] or earlier.get("changed_code"))
            if not may_be_of_other_code:
                found[earlier["lineage"]["step"], earlier["lineage"]["tokens"]] = read_scores(path.parent)
    found[record["lineage"]["step"], record["lineage"]["tokens"]] = list(scores)
    return [
        CheckpointScore(**asdict(score), step=step, tokens=tokens)
        for (step, tokens), own in sorted(found.items())
        for score in own
    ]
