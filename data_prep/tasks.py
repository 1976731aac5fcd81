"""The first stage: each task turns its documents into two runs of tokens, one for each split."""

from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import xxhash
from pydantic import BaseModel
from tokenizers import Tokenizer

from data_prep.documents import Batch, read_piece
from data_prep.encoders import Encoded, FastEncoder, FastPathError, ReferenceEncoder
from data_prep.inputs import refuse_changed
from data_prep.manifest import SPLITS, DocumentCounts
from data_prep.plan import Plan, Task
from data_prep.recipe import Recipe
from data_prep.workers import in_workers
from data_prep.workspace import Workspace
from looped_common.files import atomic_file
from looped_common.progress import Progress, format_count, note

# One row a document, so that a budget can stop at the same one however the tasks were cut. An empty one has 0 tokens.
_LEDGER = np.dtype([("file", "<u4"), ("tokens", "<u4"), ("is_val", "?"), ("is_repaired", "?")])


class Receipt(BaseModel):
    key: str
    encoder: Literal["gigatoken", "tokenizers"]
    documents: DocumentCounts
    tokens: dict[str, int]
    last_file: int


class TaskRunner:
    def __init__(self, recipe: Recipe, plan: Plan, workspace: Workspace, tokenizer: Tokenizer) -> None:
        self.recipe, self.plan, self.workspace, self.tokenizer = recipe, plan, workspace, tokenizer

    def receipt(self, task: Task) -> Receipt | None:
        key = self.plan.key(task)
        return self.workspace.load(f"tasks/{key}", Receipt) if self.output(key, "ledger").exists() else None

    def trusted_receipt(self, task: Task) -> Receipt | None:
        """Once gigatoken has been wrong anywhere, none of its work counts."""
        receipt = self.receipt(task)
        return None if receipt and receipt.encoder == "gigatoken" and self.workspace.fallback_reason else receipt

    def output(self, key: str, kind: str) -> Path:
        return self.workspace.root / "tasks" / f"{key}.{kind}"

    def cut_at(self, receipt: Receipt, train_tokens: int) -> Receipt:
        """The receipt as if the task had stopped at the document that brought it to `train_tokens`."""
        ledger = np.fromfile(self.output(receipt.key, "ledger"), _LEDGER)
        last = np.searchsorted(np.cumsum(ledger["tokens"] * ~ledger["is_val"], dtype=np.int64), train_tokens)
        return _summarize(ledger[: last + 1], receipt.key, receipt.encoder)

    def run(self, tasks: list[Task], workers: int) -> None:
        if not tasks:
            return
        is_fast = not self.workspace.fallback_reason and self._fast is not None
        if not is_fast:
            note(f"using the slower tokenizers library: {self.workspace.fallback_reason}")
        weight_left, weight_done, tokens = sum(task.weight for task in tasks), 1, 0
        with in_workers(self._run_one, tasks, workers) as results, Progress("tokenizing", len(tasks)) as progress:
            for task, receipt in results:
                weight_left, weight_done = weight_left - task.weight, weight_done + task.weight
                tokens += sum(receipt.tokens.values())
                speed = f"{format_count(tokens)} tokens  {format_count(tokens / progress.elapsed)} tokens/s"
                progress.advance(1, speed, progress.elapsed * weight_left / weight_done)
        if is_fast and (reason := self.workspace.fallback_reason):
            note(f"changed to the slower tokenizers library, which redoes all of gigatoken's work: {reason}")

    @cached_property
    def _fast(self) -> FastEncoder | None:
        try:
            if self.recipe.encoder == "tokenizers":
                raise FastPathError("the recipe sets encoder: tokenizers")
            return FastEncoder(self.tokenizer)
        except FastPathError as error:
            self.workspace.fall_back(str(error))
            return None

    def _run_one(self, task: Task) -> Receipt:
        if not self.workspace.fallback_reason and self._fast:
            try:
                self._fast.restart_sample()
                return self._encode(task, self._fast)
            except FastPathError as error:
                self.workspace.fall_back(str(error))
        return self._encode(task, ReferenceEncoder(self.tokenizer))

    def _encode(self, task: Task, encoder: FastEncoder | ReferenceEncoder) -> Receipt:
        key, ledgers, train_tokens = self.plan.key(task), [np.empty(0, _LEDGER)], 0
        batches = (
            (index, batch)
            for index, piece in task.pieces
            for batch in read_piece(self.plan.local_path(self.recipe, self.plan.candidates[index]), piece, self.recipe)
        )
        with ExitStack() as stack:
            paths = {kind: stack.enter_context(atomic_file(self.output(key, kind))) for kind in (*SPLITS, "ledger")}
            files = {kind: stack.enter_context(path.open("wb")) for kind, path in paths.items()}
            for index, batch in batches:
                train, val, ledger = self._divide(batch, encoder.encode(batch))
                ledger["file"] = index
                for kind, content in (("train", train), ("val", val), ("ledger", ledger)):
                    files[kind].write(content.data)
                ledgers.append(ledger)
                train_tokens += len(train)
                if train_tokens >= (self.recipe.train_tokens_wanted or np.inf):
                    break  # a compressed file is one task, however far past the budget it goes
            if not self.recipe.dataset:  # the key names the files' content, which may come back after this was read
                refuse_changed(self.plan.source.files[index] for index, _ in task.pieces)
        name: Literal["gigatoken", "tokenizers"] = "gigatoken" if isinstance(encoder, FastEncoder) else "tokenizers"
        receipt = _summarize(np.concatenate(ledgers), key, name)
        self.workspace.save(f"tasks/{key}", receipt)
        return receipt

    def _divide(self, batch: Batch, encoded: Encoded) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A batch's training tokens and validation tokens, with a separator after each document, and its ledger."""
        is_kept = batch.sizes > 0
        ledger = np.zeros(len(batch), _LEDGER)
        ledger["tokens"] = encoded.lengths + is_kept
        ledger["is_val"] = is_kept & _is_held_out(batch, self.recipe.val_fraction)
        ledger["is_repaired"][batch.repaired] = True
        ends = np.cumsum(encoded.lengths)[is_kept]
        tokens = np.insert(encoded.ids.astype(self.plan.tokenizer.dtype), ends, self.plan.tokenizer.eos_id)
        is_val = np.repeat(ledger["is_val"], ledger["tokens"])
        return tokens[~is_val], tokens[is_val], ledger


def _is_held_out(batch: Batch, fraction: float) -> np.ndarray:
    """By a hash of the text alone, so that copies of a document all land on one side."""
    threshold = int(fraction * 2**64)
    return np.array([value < threshold for value in map(xxhash.xxh3_64_intdigest, batch.views())], bool)


def _summarize(ledger: np.ndarray, key: str, encoder: Literal["gigatoken", "tokenizers"]) -> Receipt:
    tokens, is_val = ledger["tokens"], ledger["is_val"]
    kept, val = int(np.count_nonzero(tokens)), int(is_val.sum())
    documents = DocumentCounts(
        read=len(ledger),
        kept=kept,
        empty=len(ledger) - kept,
        repaired=int(ledger["is_repaired"].sum()),
        train=kept - val,
        val=val,
    )
    totals = {"train": int(tokens[~is_val].sum()), "val": int(tokens[is_val].sum())}
    last_file = int(ledger["file"].max(initial=0))
    return Receipt(key=key, encoder=encoder, documents=documents, tokens=totals, last_file=last_file)
