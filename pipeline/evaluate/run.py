"""An evaluation from start to end: check everything, score what is missing, write the results."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from data_prep import read_manifest, read_task, tokenizer_hash
from looped_common.errors import UserError
from looped_common.files import atomic_file, is_visible, read_json, sha256_json, write_json
from looped_common.progress import note, warn
from pipeline.evaluate.display import missing_tasks
from pipeline.evaluate.figures import draw_checkpoints, draw_curves, draw_difficulty
from pipeline.evaluate.queries import Encoder
from pipeline.evaluate.request import (
    EXIT_THRESHOLDS,
    EvalRequest,
    hash_inputs,
    hash_model,
    read_documents,
    split_by_checkpoint,
    task_files,
)
from pipeline.evaluate.results import group_weights, item_schema, summarize
from pipeline.evaluate.savings import FILES, SavingsWriter, depths_of
from pipeline.evaluate.scorer import Scorer
from pipeline.evaluate.task_requests import GeneratedRequests, HarnessRequests, Results, TaskRequests, TextRequests
from pipeline.evaluate.validation import Validation
from pipeline.evaluate.work import Store, complete
from pipeline.generate.casting import join_projections
from pipeline.generate.decoding import NO_EARLY_EXIT
from pipeline.inference.depths import Exit, Stepwise, default_loop_counts
from pipeline.inference.loading import load_measured, open_heldout, open_model, open_vocabulary, why_no_exits
from pipeline.inference.migrations import upgrade_lineage
from pipeline.inference.probe import probe_scoring
from pipeline.inference.training_data import hardest_trained
from pipeline.model import LoopedLM, ModelFolder
from pipeline.model.cost import as_run, model_cost, skeleton
from pipeline.model.probe import find_change, take_probe
from pipeline.runtime.devices import Ranks, resolve_precision
from pipeline.runtime.migrations import unlike_released_work
from pipeline.runtime.results import FORMAT_VERSION, Result, claim, hash_files
from pipeline.runtime.scores import (
    CHECKPOINT_CURVES,
    CHECKPOINT_SCORES,
    CURVES,
    DIFFICULTY_CURVES,
    ITEMS,
    RECORD,
    SCORES,
    SEQUENCES,
    CheckpointScore,
    Score,
    read_scores,
    write_scores,
)
from pipeline.runtime.weights import identify_weights

WORK = "work"
_RESULTS = (SCORES, ITEMS, SEQUENCES, CURVES, DIFFICULTY_CURVES)
_EXTRAS = (*FILES, CHECKPOINT_SCORES, CHECKPOINT_CURVES)
# Two checkpoints' records must agree in these keys to be on one curve.
_ON_ONE_CURVE = ("loops", "sequences", "headline", "precision", "prompt_hashes", "data_fingerprint", "mask_documents")


@dataclass
class Plan:
    requests: list[EvalRequest]  # one for each model to score
    loop_counts: tuple[int, ...]
    exits: list[Exit] = field(default_factory=list)
    budgets: list[Stepwise] = field(default_factory=list)
    kl_exits: list[Stepwise] = field(default_factory=list)
    validation: Validation | None = None
    tasks: list[TaskRequests] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    inputs: dict[str, str] = field(default_factory=dict)  # the hash of each of the user's files that the tasks read

    @cached_property
    def schema(self) -> pa.Schema:
        return item_schema(all(item.chance is not None for each in self.tasks for item in each.task.items))

    @property
    def shots(self) -> dict[str, int]:
        return {each.task.name: each.task.shots for each in self.tasks if isinstance(each, HarnessRequests)}


def make_plan(request: EvalRequest, requests: list[EvalRequest] | None = None) -> Plan:
    """Read all the input but the weights, so that anything wrong with it shows before any scoring."""
    requests = requests or split_by_checkpoint(request)
    model = open_model(requests[-1].model)
    model.load_plugins(request.trust_code)
    encoder = Encoder(open_vocabulary(model, request.chat), model.config.context_length, request.chat)
    plan = Plan(requests, request.loops or tuple(default_loop_counts(model.config.shape)))
    if request.text:
        plan.tasks.append(TextRequests(*read_documents(request), encoder))
    if request.sources:
        _add_data(plan, request, model)
    elif request.sequences is not None:
        raise UserError("--sequences: counts validation sequences, so it needs --data")
    if request.task_names:
        _add_harness_tasks(plan, request, encoder)
    elif request.num_fewshot:
        raise UserError("--num-fewshot: puts examples before a task's items, so it needs --tasks")
    elif request.chat:
        raise UserError("--chat: puts a task's items in the chat template, so it needs --tasks")
    names = [each.task.name for each in plan.tasks]
    if clash := next((name for name in names if names.count(name) > 1), None):
        raise UserError(f"--tasks: '{clash}' is also the name of what --text or --data scores; rename the task")

    if request.exit_kl and skeleton(model.config).is_time_conditioned:
        raise UserError(f"--exit-kl: {NO_EARLY_EXIT}")
    if request.exit_min_loops and not request.exit_kl:
        raise UserError("--exit-min-loops: applies to early exit; also give --exit-kl")
    fewest = request.exit_min_loops or Stepwise.min_loops
    plan.kl_exits = [Stepwise(plan.loop_counts[-1], None, each, fewest) for each in request.exit_kl or ()]
    plan.budgets = [Stepwise(loops, budget) for budget in request.kv_budget or () for loops in plan.loop_counts]
    thresholds = EXIT_THRESHOLDS if request.exit_thresholds is None else request.exit_thresholds
    if not (reason := why_no_exits(model)):
        plan.exits = list(map(Exit, thresholds))
    elif request.exit_thresholds or (thresholds and model.config.has_exit_gate):
        # This is no error, since a study gives all its arms the same options.
        plan.caveats.append(f"{model.path}: {reason}, so no exits are scored")
    return plan


def _add_data(plan: Plan, request: EvalRequest, model: ModelFolder) -> None:
    """The held-out loss, and the task of each source that was generated."""
    heldout = open_heldout(request, model, request.sequences or request.limit, request.share)
    plan.validation = Validation(heldout)
    if heldout.seq_len > (context := model.config.context_length):
        data = heldout.sources[0].reader.folder
        plan.caveats.append(f"{data}: its sequences are longer than the model's context, {context} tokens")
    generated = {data: task for data in request.sources if (task := read_manifest(data).task)}
    for data, task in generated.items():
        is_ambiguous = sum(other.name == task.name for other in generated.values()) > 1
        name = f"{task.name}_{data.name}" if is_ambiguous else task.name
        plan.tasks.append(GeneratedRequests(name, read_task(data), task, request.limit))


def _add_harness_tasks(plan: Plan, request: EvalRequest, encoder: Encoder) -> None:
    # lm_eval takes seconds to import, and the validation loss does not need it.
    from pipeline.evaluate.lookup import find_definitions
    from pipeline.evaluate.tasks import ChatFormat, find_caveats, load_tasks

    definitions = find_definitions(request.task_names, request.bbh_subtasks, request.num_fewshot)
    chat = ChatFormat(encoder.vocabulary.chat, request.system) if request.chat else None
    tasks = load_tasks(definitions, request.task_data, request.limit, request.fewshot_seed, chat)
    plan.caveats += find_caveats(definitions, tasks, request.num_fewshot)
    if (chosen := request.headline) != "auto":
        tasks = [replace(t, headline=chosen) if t.is_plain_choice or chosen in t.declared else t for t in tasks]
    if len({task.headline for task in tasks if task.name.startswith("bbh/")}) > 1:
        raise UserError("the BBH subtasks differ in their headline metric; choose one with --headline")
    plan.tasks[:0] = [HarnessRequests(task, encoder) for task in tasks]
    plan.inputs = hash_files(
        [*task_files(request, plan.shots), *(path for each in definitions for path in each.data_files)]
    )


def run(request: EvalRequest) -> list[Score]:
    ranks, fresh = Ranks.join(), set[Path]()
    plan = make_plan(request, ranks.from_main(partial(split_by_checkpoint, request)))
    with ExitStack() as held:
        # The other ranks must not look for the folders before they exist: NFS would cache the miss.
        ranks.from_main(partial(claim, request.out, held, WORK))
        if ranks.is_main:
            for caveat in plan.caveats:
                warn(caveat)
            if plan.tasks:
                note(f"Preparing {sum(len(asked.task.items) for asked in plan.tasks):,} items")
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
    model = load_measured(folder, record, request, quiet=not ranks.is_main)
    identity = [FORMAT_VERSION, *(record[key] for key in ("weights_sha256", "tokenizer_hash", "precision"))]
    identity += unlike_released_work(record)
    key, change = sha256_json([identity, folder.config.as_dict()]), model.changed_code
    if not folder.checks.get("probe"):
        change = ranks.from_main(partial(_change_since_first_scored, model, work / f"{key[:32]}.json"))
    store = Store(work, sha256_json([key, change]) if change else key, request.force)

    scorer = Scorer(
        join_projections(model.to(ranks.device), request.precision), request.precision, request.batch_tokens
    )
    units = [unit for each in plan.tasks for unit in each.work(scorer)]
    units += plan.validation.work(scorer) if plan.validation else []
    depths = dict.fromkeys([*plan.loop_counts, *plan.exits, *depths_of([*plan.budgets, *plan.kl_exits])])
    return complete(units, list(depths), store, ranks), model.changed_code


def _change_since_first_scored(model: LoopedLM, path: Path) -> str | None:
    """Check a model whose folder has no probe against a probe that is kept with the stored work."""
    if not is_visible(path):
        write_json(path, take_probe(model))
    elif change := find_change(model, read_json(path)):
        warn(
            f"the model computes something else than when it was first scored into {path.parent}; that work is not used"
        )
        return change[1]
    return None


def _describe(request: EvalRequest, model: ModelFolder, plan: Plan, precision: str) -> dict[str, Any]:
    tasks, heldout = [each.task for each in plan.tasks], plan.validation.heldout if plan.validation else None
    generated = [each for each in plan.tasks if isinstance(each, GeneratedRequests)]
    trained_on = upgrade_lineage(model.lineage, model.path, list(request.sources))["trained_on"] if generated else []
    model_hashes = hash_model(model.path)
    return {
        "model": str(model.path.resolve()),
        **identify_weights(model.weights),
        "tokenizer_hash": tokenizer_hash(model.tokenizer),
        "lineage": model.lineage,
        "layout": model.config.layout,
        "loops": list(plan.loop_counts),
        "tasks": [task.name for task in tasks],
        "shots": plan.shots,
        "chat": request.chat,
        "system": request.system,
        "hardest_trained": {each.task.name: hardest_trained(trained_on, each.generator) for each in generated},
        "exit_thresholds": [each.threshold for each in plan.exits],
        "kv_budgets": list(request.kv_budget or ()),
        "kl_thresholds": list(request.exit_kl or ()),
        "exit_min_loops": request.exit_min_loops,
        "limit": request.limit,
        "sequences": len(heldout) if heldout else None,
        "headline": request.headline,
        "precision": precision,
        "code": probe_scoring(),
        "task_hashes": {task.name: task.sha256 for task in tasks},
        "prompt_hashes": {task.name: task.prompt_hash for task in tasks},
        "data_fingerprint": heldout.fingerprint if heldout else None,
        "sources": heldout.mixture if heldout else {},
        "mask_documents": bool(heldout and heldout.mask_documents),
        "model_hashes": model_hashes,
        "inputs_sha256": hash_inputs(request, model_hashes, plan.shots),
    }


def _write(
    request: EvalRequest, model: ModelFolder, plan: Plan, results: Results, record: dict[str, Any], fresh: set[Path]
) -> list[Score]:
    """`fresh` has the folders that this command wrote."""
    out, layout = request.out, as_run(model.config)
    # An earlier evaluation's files must not pass for this one's.
    for name in (RECORD, *_RESULTS, *_EXTRAS):
        (out / name).unlink(missing_ok=True)
    scores: list[Score] = []
    if plan.validation:
        table, scores = plan.validation.tabulate(results, plan.loop_counts, layout)
        with atomic_file(out / SEQUENCES) as temporary:
            pq.write_table(table, temporary)
    if plan.tasks:
        with atomic_file(out / ITEMS) as temporary, pq.ParquetWriter(temporary, plan.schema) as writer:
            for loops in plan.loop_counts:
                graded = [asked.grade(results, loops) for asked in plan.tasks]
                writer.write_table(pa.concat_tables(task.table(loops, plan.schema) for task in graded))
                scores += summarize(graded, loops, layout)
    write_scores(out, scores)
    draw_curves(scores, layout.loops, out / CURVES)
    if any(score.kind == "difficulty" for score in scores):
        draw_difficulty(scores, layout.loops, out / DIFFICULTY_CURVES, record["hardest_trained"])
    writer = SavingsWriter(out, plan.validation, plan.tasks, plan.schema, results, layout, scores)
    if plan.exits:
        writer.write_gate(plan.exits)
    if plan.budgets:
        writer.write_budgets(plan.budgets, model_cost(model.config, _priced_length(plan, model)))
    if plan.kl_exits:
        writer.write_kl_exits(plan.kl_exits, model_cost(model.config, _priced_length(plan, model)))
    if request.checkpoints:
        over_training = _over_training(out, record, scores, fresh)
        write_scores(out, over_training, CHECKPOINT_SCORES)
        draw_checkpoints(over_training, layout.loops, out / CHECKPOINT_CURVES)
    averaged = {score.task for score in scores if score.headline}
    groups = group_weights([asked.task for asked in plan.tasks])
    outcome = {
        "groups": {group.name: weights for group, weights in groups.items() if group.name in averaged},
        "partial": any(score.partial for score in scores),
        "missing_tasks": missing_tasks(scores),
        "files": [name for name in (*_RESULTS, *_EXTRAS) if (out / name).is_file()],
    }
    request.result.write(record | outcome, plan.inputs)
    return scores


def _priced_length(plan: Plan, model: ModelFolder) -> int:
    """The length of the sequences for which attention's FLOPs are counted."""
    return plan.validation.heldout.seq_len if plan.validation else model.config.context_length


def _over_training(
    out: Path, record: dict[str, Any], scores: Sequence[Score], fresh: set[Path]
) -> list[CheckpointScore]:
    """These scores and the checkpoints', including those of checkpoints that have been deleted since."""

    def basis(record: dict[str, Any]) -> list[Any]:
        return [record["lineage"].get("run_id"), *(record[key] for key in _ON_ONE_CURVE)]

    found = {}
    for path in out.glob(f"checkpoints/*/{RECORD}"):
        with suppress(UserError):  # a damaged record costs the curve one point
            earlier = Result(path.parent, "evaluation")
            # Under changed code, only what this very command scored is known to be of the same code.
            holds = path.parent in fresh or (not record["changed_code"] and earlier.status(code=record["code"]).holds)
            if holds and basis(earlier.record) == basis(record):
                lineage = earlier.record["lineage"]
                found[lineage["step"], lineage["tokens"]] = read_scores(path.parent)
    found[record["lineage"]["step"], record["lineage"]["tokens"]] = list(scores)
    return [
        CheckpointScore(**asdict(score), step=step, tokens=tokens)
        for (step, tokens), own in sorted(found.items())
        for score in own
    ]
