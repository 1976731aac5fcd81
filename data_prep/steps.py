"""Making a data folder: in one call, or as a fetch, the parts of a Slurm array and a finishing step."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from data_prep import migrations
from data_prep.claim import Claim
from data_prep.generated import generate
from data_prep.inputs import OutageError, refuse_changed
from data_prep.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    PLAIN_VERSION,
    TOKENIZER,
    DocumentCounts,
    EncoderRecord,
    Manifest,
)
from data_prep.plan import Plan, Task, take_files
from data_prep.recipe import Recipe
from data_prep.tasks import Packer, Receipt, TaskRunner
from data_prep.workers import default_workers
from looped_common.errors import UserError
from looped_common.files import NFS_DELAY, is_visible, write_text
from looped_common.progress import note, warn, warn_once

_FEW_SEQUENCES = 8


class _TooLittleTextError(UserError):
    """The recipe can never complete, so its finished tasks are worth nothing."""


def prepare(recipe: Recipe, workers: int | None = None) -> Manifest:
    """Do whatever the recipe's folder still needs, fetching included."""
    return _complete(recipe, workers, alone=True)


def finish(recipe: Recipe, workers: int | None = None) -> Manifest:
    """Write the shards and the manifest once every part has run. Needs no internet."""
    return _complete(recipe, workers, alone=False)


def why_outdated(folder: Path, recipe: Recipe | None = None) -> str | None:
    """Why a complete folder's recipe would not give its tokens and targets today, and what to do. None if it would."""
    return migrations.why_outdated(folder, recipe, prepare)


def warn_if_outdated(folder: Path, recipe: Recipe | None = None) -> None:
    if reason := why_outdated(folder, recipe):
        warn_once(f"{folder.absolute()}: {reason}")


def fetch(recipe: Recipe) -> None:
    """Download the tokenizer and as many files as the budget needs, and plan the tasks."""
    claim = Claim(recipe)
    if not claim.complete():
        with _working(claim):
            if not claim.complete():
                _fetch_shortfall(_open(claim, may_download=True))
                return
        claim.workspace.remove()


def prepare_part(recipe: Recipe, part: int, parts: int, workers: int | None = None) -> None:
    """Run every `parts`-th task, starting from number `part`. Needs no internet after `fetch`."""
    if not 0 <= part < parts:
        raise UserError(f"part {part}/{parts} does not exist; parts count from 0 to N-1")
    claim, workers = Claim(recipe), _count_workers(workers)
    if claim.complete():
        return
    with _reporting_full_disk(claim), ExitStack() as stack:
        with claim.workspace.lock():
            if claim.complete():
                claim.workspace.remove()
                return
            runner = _open(claim, may_download=False)
            stack.enter_context(claim.workspace.part_lock(part, parts))
        share = _within_budget(runner, lambda _: None)[part::parts]
        runner.run([task for task in share if not runner.trusted_receipt(task)], workers)


def _complete(recipe: Recipe, workers: int | None, alone: bool) -> Manifest:
    claim, workers = Claim(recipe), _count_workers(workers)
    manifest = claim.complete()
    if manifest is None:
        with _working(claim):
            manifest = claim.complete() or _make(_open(claim, may_download=alone), workers, alone)
    claim.workspace.remove()
    warn_if_outdated(recipe.out, recipe)
    return manifest


def _count_workers(workers: int | None) -> int:
    if workers is not None and workers < 1:
        raise UserError(f"--workers must be at least 1, not {workers}")
    return workers or default_workers()


@contextmanager
def _working(claim: Claim) -> Iterator[None]:
    """Hold the folder's lock, once every part has ended."""
    workspace, tokenizer = claim.workspace, claim.folder / TOKENIZER
    with _reporting_full_disk(claim), workspace.lock():
        workspace.wait_for_parts()
        workspace.remove_temporary_files()
        had_tokenizer = is_visible(tokenizer)
        was_begun = is_visible(workspace.root / "plan.json") or is_visible(claim.folder / MANIFEST)
        try:
            yield
        except UserError as error:
            # A first attempt that made nothing must not reserve the folder against the corrected recipe.
            has_shards = bool(claim.recipe.generator) and any(claim.folder.glob("train/*.tar"))
            has_work = has_shards or any(workspace.root.glob("tasks/*.json")) or isinstance(error, OutageError)
            if not was_begun and (not has_work or isinstance(error, _TooLittleTextError)):
                if not had_tokenizer:
                    tokenizer.unlink(missing_ok=True)
                workspace.remove()
                with suppress(OSError):
                    claim.folder.rmdir()
            raise


@contextmanager
def _reporting_full_disk(claim: Claim) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        advice = "make room and run the same command again; finished work is kept"
        raise UserError(f"{claim.folder}: cannot be written ({error.strerror}); {advice}") from error


def _open(claim: Claim, may_download: bool) -> TaskRunner:
    """Load the folder's plan, or make it, and see that its files are here."""
    recipe, plan = claim.recipe, claim.saved_plan()
    if recipe.dataset and not may_download and not (plan and plan.is_fetched):
        raise UserError(f"{claim.folder}: nothing is fetched yet; run `looped data fetch` with this recipe first")
    plan = plan or claim.new_plan()
    runner = TaskRunner(recipe, plan, claim.workspace, claim.vocabulary(plan.tokenizer))
    if not (claim.folder / TOKENIZER).exists():
        write_text(claim.folder / TOKENIZER, runner.vocabulary.tokenizer.to_str())
    if not plan.is_fetched:
        _take_files(runner, recipe.train_tokens_wanted)
    elif recipe.dataset:
        _restore_downloads(recipe, plan, may_download)
    return runner


def _take_files(runner: TaskRunner, tokens: int | None) -> None:
    take_files(runner.plan, runner.recipe, runner.vocabulary, tokens)
    runner.workspace.save("plan", runner.plan)


def _restore_downloads(recipe: Recipe, plan: Plan, may_download: bool) -> None:
    """Download any missing or truncated file again, as scratch space gets purged and copies get cut short."""
    for file in plan.source.files:
        if is_visible(path := plan.local_path(recipe, file.name)) and path.stat().st_size == file.bytes:
            continue
        if not may_download:
            raise UserError(f"{path}: is gone or cut short; run `looped data fetch` with this recipe again")
        plan.download(recipe, file.name)


def _within_budget(runner: TaskRunner, receipt_of: Callable[[Task], Receipt | None]) -> list[Task]:
    """The first tasks, as many as the budget needs: going by a task's receipt if it has one, else by its estimate."""
    wanted, total = runner.recipe.train_tokens_wanted, 0.0
    for count, task in enumerate(runner.plan.tasks if wanted else [], 1):
        receipt = receipt_of(task)
        total += receipt.tokens["train"] if receipt else task.expected_tokens
        if wanted and total >= wanted:
            return runner.plan.tasks[:count]
    return runner.plan.tasks


def _shortfall(runner: TaskRunner) -> int:
    """The tokens that more files must supply, once every task has run and the estimate has proved too high."""
    receipts = [runner.receipt(task) for task in runner.plan.tasks] if runner.plan.has_more_files else [None]
    if not all(receipts):
        return 0
    total = sum(receipt.tokens["train"] for receipt in receipts if receipt)
    return max((runner.recipe.train_tokens_wanted or 0) - total, 0)


def _fetch_shortfall(runner: TaskRunner) -> None:
    if tokens := _shortfall(runner):
        for task in runner.plan.tasks:
            if receipt := runner.receipt(task):  # parts use the estimates, and would otherwise fall short again
                task.expected_tokens = receipt.tokens["train"]
        _take_files(runner, tokens)


def _tokenize(runner: TaskRunner, workers: int, alone: bool) -> list[Receipt]:
    """Run tasks until the budget or the input is used up, and give their receipts."""
    if not alone:
        # Slurm starts this step the moment that the last part ends, on another node.
        wait = NFS_DELAY if "SLURM_JOB_ID" in os.environ else 0
        for task in _within_budget(runner, lambda _: None):
            if not all(is_visible(runner.output(runner.plan.key(task), kind), wait) for kind in ("json", "ledger")):
                break
        shared_out = _within_budget(runner, lambda _: None)[: len(_within_budget(runner, runner.receipt))]
        if missing := [number for number, task in enumerate(shared_out) if not runner.receipt(task)]:
            problem = f"{len(missing)} of {len(shared_out)} tasks are unfinished (the first is number {missing[0]})"
            raise UserError(f"{runner.recipe.out}: {problem}; run the parts again, or leave out --finish")
    while True:
        if not alone and runner.recipe.dataset and _shortfall(runner):
            advice = "run `looped data fetch` again, then the parts and this step"
            raise UserError(f"{runner.recipe.out}: the fetched files fall short of the budget; {advice}")
        _fetch_shortfall(runner)
        tasks = _within_budget(runner, runner.trusted_receipt)
        receipts = [runner.trusted_receipt(task) for task in tasks]
        if all(receipts) and not _shortfall(runner):
            return [receipt for receipt in receipts if receipt]
        if done := sum(map(bool, receipts)):
            note(f"{done} of {len(tasks)} tasks are done already")
        runner.run([task for task, receipt in zip(tasks, receipts, strict=True) if not receipt], workers)


def _make(runner: TaskRunner, workers: int, alone: bool) -> Manifest:
    """Tokenize, cut at the budget, pack, and write the manifest. `alone` means that no parts ran before."""
    recipe, plan = runner.recipe, runner.plan
    if recipe.generator:
        return generate(recipe, plan.tokenizer)
    while True:
        receipts, files = _tokenize(runner, workers, alone), plan.source.files
        if not recipe.dataset:
            refuse_changed(files)
        tokens, wanted = sum(receipt.tokens["train"] for receipt in receipts), recipe.train_tokens_wanted
        if plan.has_labels and not tokens:
            counts = _count_documents(receipts)
            problem = f"{counts.too_long:,} are longer than {recipe.seq_len} tokens and {counts.empty:,} have no answer"
            raise _TooLittleTextError(f"the input gives no training example: {problem}; add some, or raise --seq-len")
        if tokens < recipe.seq_len and not plan.has_labels:
            problem = f"the input gives {tokens:,} training tokens, too few for one sequence of {recipe.seq_len}"
            raise _TooLittleTextError(f"{problem}; add text, or lower --seq-len")
        if wanted and tokens >= wanted:
            receipts[-1] = runner.cut_at(receipts[-1], wanted - (tokens - receipts[-1].tokens["train"]))
            files = files[: receipts[-1].last_file + 1]
        packer = Packer(runner, receipts)
        if not (lost := packer.tasks_to_redo()):
            break
        runner.run([plan.tasks[number] for number in lost], workers)

    reason = runner.workspace.fallback_reason
    splits, is_plain = packer.run(workers), recipe.kind == "text" and not plan.tokenizer.starts_with_bos
    manifest = Manifest(
        format_version=PLAIN_VERSION if is_plain else FORMAT_VERSION,
        fingerprint="",
        seq_len=recipe.seq_len,
        settings=plan.settings,
        tokenizer=plan.tokenizer,
        encoder=EncoderRecord(name="tokenizers" if reason else "gigatoken", reason=reason),
        documents=_count_documents(receipts),
        source=plan.source.model_copy(update={"files": files}),
        train=splits["train"],
        val=splits["val"],
        has_labels=plan.has_labels,
        rules=plan.rules,
    )
    manifest.write(recipe.out)
    _warn_of_shortages(recipe, manifest)
    return manifest


def _count_documents(receipts: list[Receipt]) -> DocumentCounts:
    return sum((receipt.documents for receipt in receipts), DocumentCounts())


def _warn_of_shortages(recipe: Recipe, manifest: Manifest) -> None:
    tokens, documents = manifest.train.tokens - manifest.train.dropped_tokens, manifest.documents
    if documents.too_long:
        left_out = f"{documents.too_long:,} of {documents.read:,} examples are left out"
        warn(f"{left_out}, as they are longer than {recipe.seq_len} tokens; to keep them, raise --seq-len")
    if recipe.tokens and tokens < recipe.tokens:
        warn(f"the input ran out at {tokens:,} training tokens, short of the budget of {recipe.tokens:,}")
    if recipe.val_fraction and manifest.val.sequences < _FEW_SEQUENCES:
        held_out = f"{manifest.val.sequences} sequence(s), from {manifest.documents.val} document(s)"
        warn(f"validation has only {held_out}; for more, raise --val-fraction from {recipe.val_fraction:g}")
