"""Documents to tokens, by their kind: text, ready-made ids, a prompt with its answer, or a conversation."""

import json
import os
import re
from datetime import date
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from tokenizers import Tokenizer

from data_prep.documents import Batch
from data_prep.encoders import Encoded, FastEncoder, ReferenceEncoder
from data_prep.manifest import IGNORE, ChatTemplate, TokenizerRecord
from data_prep.recipe import Reading
from data_prep.tokenizer import special_tokens
from looped_common.errors import UserError

# Unicode noncharacters. They bracket an answer, and keep a special token's spelling from matching.
_OPEN, _CLOSE, _BREAK = "\ufdd0", "\ufdd1", "\ufdd2"
_MARKS = re.compile(f"[{_OPEN}{_CLOSE}{_BREAK}]")
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")

Message = dict[str, Any]


class _BadDocumentError(Exception):
    pass


class DocumentEncoder:
    """Each document's tokens, ending with the separator. With labels, a token is a row: input, label, is first."""

    def __init__(self, reading: Reading, tokenizer: Tokenizer, record: TokenizerRecord) -> None:
        self._kind, self._record = reading.kind, record
        self._chat = Chat(record.chat, tokenizer, record.name) if record.chat else None

    def encode(self, batch: Batch, encoder: FastEncoder | ReferenceEncoder, origin: Path) -> Encoded:
        try:
            return self._encode(batch, encoder)
        except _BadDocumentError as error:
            raise UserError(f"{origin}: {error}") from error

    def _encode(self, batch: Batch, encoder: FastEncoder | ReferenceEncoder) -> Encoded:
        if self._kind == "text":
            return self._with_separators(encoder.encode(batch), batch)
        values = [json.loads(batch.text(row) or "[]") for row in range(len(batch))]
        if self._kind == "ids":
            return self._with_separators(Encoded.of([self._checked(ids) for ids in values]), batch)
        if self._chat:
            return Encoded.of([self._labelled(*self._chat.encode(messages)) for messages in values])
        # Encode prompt and answer separately, so that the prompt has the ids that it will have at inference.
        encoded = encoder.encode(Batch.of(text for pair in values for text in pair or ("", "")))
        halves = np.split(encoded.ids, np.cumsum(encoded.lengths)[:-1])
        return Encoded.of([self._answered(*halves[at : at + 2]) for at in range(0, len(halves), 2)])

    def _with_separators(self, encoded: Encoded, batch: Batch) -> Encoded:
        is_kept = batch.sizes > 0
        ends = np.cumsum(encoded.lengths)[is_kept]
        tokens = np.insert(encoded.ids.astype(self._record.dtype), ends, self._record.eos_id)
        return Encoded(tokens, encoded.lengths + is_kept)

    def _checked(self, ids: list[int]) -> np.ndarray:
        size = self._record.vocab_size
        if ids and not 0 <= min(ids) <= max(ids) < size:
            problem = f"has the id {min(ids) if min(ids) < 0 else max(ids)}, and the tokenizer's are 0 to {size - 1}"
            raise _BadDocumentError(f"the document that starts {ids[:5]} {problem}; give the tokenizer that made them")
        while ids and ids[-1] == self._record.eos_id:  # the separator, or padding
            ids.pop()
        return np.array(ids, np.uint32)

    def _answered(self, prompt: np.ndarray, answer: np.ndarray) -> np.ndarray:
        ids = np.concatenate([prompt, answer, [self._record.eos_id]])
        return self._labelled(ids, (np.arange(len(ids)) >= len(prompt)) & bool(len(answer)))

    def _labelled(self, ids: np.ndarray, is_target: np.ndarray) -> np.ndarray:
        if not is_target[1:].any():
            return np.empty((0, 3), "<i4")
        if ids[-1] != self._record.eos_id:
            ids, is_target = np.append(ids, self._record.eos_id), np.append(is_target, False)
        labels = np.append(np.where(is_target, ids, IGNORE)[1:], IGNORE)
        return np.stack([ids, labels, np.arange(len(ids)) == 0], axis=1).astype("<i4")


class Chat:
    """A chat template, rendered as transformers does it: in Jinja's sandbox, since it is untrusted code."""

    def __init__(self, chat: ChatTemplate, tokenizer: Tokenizer, name: str) -> None:
        from jinja2 import TemplateSyntaxError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        def refuse(message: str) -> NoReturn:
            raise ValueError(message)

        jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        jinja.add_extension("jinja2.ext.loopcontrols")
        jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        jinja.filters["answer"] = lambda text: _OPEN + text + _CLOSE
        # A fixed day, so that the shards do not depend on when they are made.
        names = chat.tokens | {"raise_exception": refuse, "strftime_now": date(2025, 1, 1).strftime, "tools": None}
        source, self._tags = _GENERATION_TAG.subn(
            lambda tag: tag[1] + ("endfilter" if tag[2] else "filter answer"), chat.template
        )
        try:
            self._template = jinja.from_string(source, names)
        except TemplateSyntaxError as error:
            raise UserError(f"{name}: line {error.lineno} of its chat template is broken ({error.message})") from error
        self._special = re.compile("|".join(map(re.escape, special_tokens(tokenizer))) or "(?!)")
        self._tokenizer = Tokenizer.from_str(tokenizer.to_str())  # this copy reads a special token's spelling as its id

    def encode(self, messages: list[Message]) -> tuple[np.ndarray, np.ndarray]:
        """The conversation's ids, and which of them are the assistant's."""
        messages = self._as_text(messages)
        text = self._render(messages) if messages else ""
        is_answer = np.zeros(len(text), bool)
        for start, stop in self._answers(messages, text):
            is_answer[start:stop] = True
        is_answer = np.delete(is_answer, [mark.start() for mark in _MARKS.finditer(text)])
        answered = np.concatenate([[0], np.cumsum(is_answer)])
        ids, is_target, at = [], [], 0
        for stretch in text.replace(_OPEN, "").replace(_CLOSE, "").split(_BREAK):
            encoding = self._tokenizer.encode(stretch, add_special_tokens=False)
            ids += encoding.ids
            is_target += [answered[at + stop] > answered[at + start] for start, stop in encoding.offsets]
            at += len(stretch)
        return np.array(ids, np.int64), np.array(is_target, bool)

    def _as_text(self, value: Any) -> Any:
        """A special token's spelling in a message must not end the turn."""
        if isinstance(value, str):
            return self._special.sub(lambda found: found[0][0] + _BREAK + found[0][1:], _MARKS.sub("\ufffd", value))
        if isinstance(value, dict):
            return {key: self._as_text(item) for key, item in value.items()}
        return list(map(self._as_text, value)) if isinstance(value, list) else value

    def _answers(self, messages: list[Message], text: str) -> list[tuple[int, int]]:
        """The spans that the template tags as `generation`, or else each assistant's message with its end of turn."""
        if self._tags:
            return [found.span() for found in re.finditer(f"{_OPEN}.*?{_CLOSE}", text, re.DOTALL)]
        spans, blank = [], {"role": "assistant", "content": _OPEN}
        for at in (at for at, message in enumerate(messages) if message["role"] == "assistant"):
            # Compare with a rendering that blanks this message, since a template may rewrite earlier turns.
            before, mark, after = self._render([*messages[:at], blank, *messages[at + 1 :]]).partition(_OPEN)
            if mark:
                stop = len(text) - _in_common(text[::-1], after[::-1])
                closing = self._render([*messages[:at], blank]).partition(_OPEN)[2]
                closing = closing[: found.end()] if (found := self._special.search(closing)) else closing
                spans.append((_in_common(text, before), stop + _in_common(text[stop:], closing)))
        return spans

    def _render(self, messages: list[Message]) -> str:
        try:
            return self._template.render(messages=messages, add_generation_prompt=False)
        except Exception as error:  # a template can raise anything
            which = f"the conversation that starts {str(messages[0]['content'])[:40]!r}"
            raise _BadDocumentError(f"the chat template refuses {which} ({error}); mend one of them") from error


def _in_common(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 (characters are meant)
