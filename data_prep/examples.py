"""Documents to tokens, by their kind: text, ready-made ids, a prompt with its answer, or a conversation."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from data_prep.chat import ChatError
from data_prep.documents import Batch
from data_prep.encoders import Encoded, FastEncoder, ReferenceEncoder
from data_prep.manifest import IGNORE, id_type
from data_prep.recipe import Recipe
from data_prep.rows import is_conversation
from data_prep.targets import label_conversation
from data_prep.vocabulary import Vocabulary
from looped_common.errors import UserError

_NOTHING = np.empty((0, 3), "<i4")


class _BadDocumentError(Exception):
    pass


class DocumentEncoder:
    """Each document's tokens, ending with the separator. With labels, a token is a row: input, label, is first."""

    def __init__(self, recipe: Recipe, vocabulary: Vocabulary, has_labels: bool) -> None:
        self._recipe, self._has_labels = recipe, has_labels
        self._size, self._separator = vocabulary.size, vocabulary.separator
        self._chat = vocabulary.chat if vocabulary.conventions.chat else None
        # In a stream of plain text, a separator that is BOS too already stands before the next document.
        self._start = [each for each in vocabulary.start_ids if has_labels or each != self._separator]

    def encode(self, batch: Batch, encoder: FastEncoder | ReferenceEncoder, origin: Path) -> Encoded:
        try:
            return self._encode(batch, encoder)
        except _BadDocumentError as error:
            raise UserError(f"{origin}: {error}") from error

    def _encode(self, batch: Batch, encoder: FastEncoder | ReferenceEncoder) -> Encoded:
        if self._recipe.kind == "text":
            return self._framed(encoder.encode(batch), batch, self._start)
        documents = [json.loads(batch.text(row) or "[]") for row in range(len(batch))]
        if self._recipe.kind == "ids":
            if self._has_labels:
                return Encoded.of(list(map(self._labelled_ids, documents)))
            return self._framed(Encoded.of(list(map(self._plain_ids, documents))), batch, [])
        if self._recipe.kind == "answers" and any(
            is_conversation(each) != bool(self._chat) for each in documents if each
        ):
            raise _BadDocumentError("some prompts are texts and others lists of messages; pack each kind by itself")
        if self._chat:
            return Encoded.of(list(map(self._conversation, documents)))
        # Encode prompt and answer separately, so that the prompt has the ids that it will have at inference.
        encoded = encoder.encode(Batch.of(text for pair in documents for text in pair or ("", "")))
        halves = np.split(encoded.ids, np.cumsum(encoded.lengths)[:-1])
        return Encoded.of([self._answered(*halves[at : at + 2]) for at in range(0, len(halves), 2)])

    def _framed(self, encoded: Encoded, batch: Batch, start: list[int]) -> Encoded:
        """Put `start` before each document that is not empty, and the separator after it."""
        is_kept = batch.sizes > 0
        ends = np.cumsum(encoded.lengths)[is_kept]
        places = np.stack([ends - encoded.lengths[is_kept], ends] if start else [ends], axis=1)
        added = np.tile([*start, self._separator], len(ends))
        tokens = np.insert(encoded.ids.astype(id_type(self._size)), places.ravel(), added)
        return Encoded(tokens, encoded.lengths + is_kept * places.shape[1])

    def _plain_ids(self, ids: Any) -> np.ndarray:
        if isinstance(ids, dict):
            problem = f"the document that starts {ids['ids'][:5]} leaves tokens without a loss, unlike the first ones"
            raise _BadDocumentError(f"{problem}; set labels_column, such as labels_column=labels, to keep its labels")
        ids = self._checked(ids)
        while ids and ids[-1] == self._separator:  # the separator, or padding
            ids.pop()
        return np.array(ids, np.uint32)

    def _labelled_ids(self, document: Any) -> np.ndarray:
        given, is_target = (document["ids"], document["is_target"]) if isinstance(document, dict) else (document, None)
        ids = self._checked(given)
        is_target = [0] * (len(ids) - len(given)) + (is_target or [1] * len(given))
        while ids[-2:] == [self._separator] * 2 and not is_target[-1]:  # padding
            del ids[-1], is_target[-1]
        return self._example(np.array(ids), np.where(is_target, ids, IGNORE)[1:])

    def _checked(self, ids: list[int]) -> list[int]:
        """The ids, after the start token if they lack it."""
        if ids and not 0 <= min(ids) <= max(ids) < self._size:
            problem = (
                f"has the id {min(ids) if min(ids) < 0 else max(ids)}, and the tokenizer's are 0 to {self._size - 1}"
            )
            raise _BadDocumentError(f"the document that starts {ids[:5]} {problem}; give the tokenizer that made them")
        return self._start + ids if ids and ids[:1] != self._start else ids

    def _answered(self, prompt: np.ndarray, answer: np.ndarray) -> np.ndarray:
        ids = np.concatenate([np.array(self._start, np.int64), prompt, answer, [self._separator]])
        is_target = (np.arange(len(ids)) >= len(self._start) + len(prompt)) & bool(len(answer))
        return self._example(ids, np.where(is_target, ids, IGNORE)[1:])

    def _conversation(self, document: Any) -> np.ndarray:
        assert self._chat
        messages, variables = (
            (document["messages"], document["variables"]) if "messages" in document else (document, {})
        )
        try:
            return self._example(*label_conversation(self._chat, messages, variables)) if messages else _NOTHING
        except ChatError as error:
            which = f"the conversation that starts {str(messages[0]['content'])[:40]!r}"
            raise _BadDocumentError(f"{which}: {error}; mend the conversation or the template") from error

    def _example(self, ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """`labels` has what each position must predict, and may leave out the last."""
        if (labels == IGNORE).all():
            return _NOTHING
        # Ready-made examples are often cut to the very length of a sequence, and no stage needs their separator.
        is_full = self._recipe.kind == "ids" and len(ids) == self._recipe.seq_len
        if ids[-1] != self._separator and not is_full:
            ids = np.append(ids, self._separator)
        labels = np.pad(labels, (0, len(ids) - len(labels)), constant_values=IGNORE)
        return np.stack([ids, labels, np.arange(len(ids)) == 0], axis=1).astype("<i4")
