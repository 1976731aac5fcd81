"""Conversations to text and to ids, through a chat template. transformers renders it, in Jinja's sandbox."""

import inspect
import json
import re
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from datetime import date
from functools import cached_property
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from data_prep.manifest import ChatTemplate
from data_prep.rows import Message
from data_prep.tokenizer import special_tokens
from looped_common.errors import UserError

# Unicode noncharacters. The first breaks up a special token's spelling, so that it stays text.
_BREAK, _REAL = "\ufdd2", "\ufdd3"
MARK = "LoopedMark7351"  # stands for a message's text, to find where a template puts it; no template alters it
_ASKS_THE_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
# Sample messages, from whose rendering the end tokens are read.
_NEXT = "LoopedNext7351"
_QUESTION, _ANSWER = {"role": "user", "content": "Question"}, {"role": "assistant", "content": MARK}
_CALL = {"id": "a12345678", "type": "function", "function": {"name": MARK, "arguments": {"x": 1}}}
_RESULT = {"role": "tool", "tool_call_id": _CALL["id"], "name": "f", "content": _NEXT}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}, "required": ["x"]}
_TOOL = {"type": "function", "function": {"name": "f", "description": "f", "parameters": _PARAMETERS}}


class ChatError(UserError):
    """The template cannot render a conversation, or does not show what the model must write."""


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


class Chat:
    """Text from `render` is for `encode` alone: it marks which special tokens' spellings are only text."""

    def __init__(self, chat: ChatTemplate, tokenizer: Tokenizer, end_tokens: Sequence[str]) -> None:
        """`end_tokens` has every token that is known to end a generation, the separator first."""
        from transformers import PreTrainedTokenizerFast

        def dated(template: str) -> str:
            return _ASKS_THE_DATE.sub(lambda call: json.dumps(day.strftime(call[2])), template)

        day, source, self._tokens = chat.day or date.today(), chat.template, chat.tokens
        template = dated(source) if isinstance(source, str) else {name: dated(each) for name, each in source.items()}
        self._theirs = PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template)
        self._tokenizer: Tokenizer = (
            self._theirs.backend_tokenizer
        )  # this copy reads a special token's spelling as its id
        self._added = {token.content: id_ for id_, token in tokenizer.get_added_tokens_decoder().items()}
        self._special = special_tokens(tokenizer)
        self._own_arguments = inspect.signature(self._theirs.apply_chat_template).parameters.keys() - {"tools"}
        ends = [*end_tokens, *self._turn_ends(end_tokens, None), *self._turn_ends(end_tokens, {"tools": [_TOOL]})]
        self.end_tokens = list(dict.fromkeys(ends))
        self._controls = {*self._special, *self.end_tokens} & self._added.keys()
        self._control = any_of(self._controls)

    def render(self, messages: Sequence[Message], variables: dict[str, Any] | None = None, **options: bool) -> str:
        """Messages and `variables` must come from `as_text`. `options` are those of `apply_chat_template`."""
        from jinja2 import TemplateSyntaxError

        if taken := self._own_arguments & (variables or {}).keys() - {"documents"}:
            raise ChatError(f"chat_template_kwargs may not set {min(taken)}")
        try:
            settings = self._tokens | (variables or {}) | options
            text = self._theirs.apply_chat_template(list(messages), tokenize=False, **settings)
        except TemplateSyntaxError as error:
            raise ChatError(f"line {error.lineno} of its chat template is broken ({error.message})") from error
        except Exception as error:  # a template can raise anything
            raise ChatError(f"the chat template refuses it ({' '.join(str(error).split())[:200]})") from error
        return text.replace(ascii(_BREAK).strip("'"), _BREAK)  # as `tojson` may write it

    def prompt(self, messages: Sequence[Message], continues: bool = False) -> str:
        """The text after which the model answers or, if it `continues`, goes on with the last message."""
        options = {"continue_final_message" if continues else "add_generation_prompt": True}
        return self.render(self.messages_as_text(messages), None, **options)

    def as_text(self, value: Any, but: Container[str] = ()) -> Any:
        """A text, or a list or object of texts, in which no special token's spelling will become that token."""
        if isinstance(value, str):
            text = value.replace(_BREAK, "\ufffd").replace(_REAL, "\ufffd")
            return self._control.sub(lambda at: at[0] if at[0] in but else at[0][0] + _BREAK + at[0][1:], text)
        if isinstance(value, dict):
            return {self.as_text(key, but): self.as_text(item, but) for key, item in value.items()}
        return [self.as_text(item, but) for item in value] if isinstance(value, list) else value

    def messages_as_text(self, messages: Sequence[Message]) -> list[Message]:
        """`as_text`, but an answer keeps the tags that a model is meant to write, such as <think>."""
        return [self.as_text(each, self._answer_tags if each["role"] == "assistant" else ()) for each in messages]

    @cached_property
    def _answer_tags(self) -> set[str]:
        """Special tokens that come as a pair, one with a slash, and frame neither a text nor a question."""
        frame = {*self.end_tokens, *self._tokens.values(), *self._control.findall(self._attempt([_QUESTION]))}
        pairs = [{token, token.replace("/", "", 1)} for token in self._controls if "/" in token]
        return {token for pair in pairs if pair <= self._controls - frame for token in pair}

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        encodings = self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        pairs = zip(texts, encodings, strict=True)
        return [self.encode(text)[0].tolist() if _BREAK in text else each.ids for text, each in pairs]

    def encode(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and each one's first and last place in `text`, as [tokens, 2]. The last is exclusive."""
        if _BREAK not in text:
            encoding = self._tokenizer.encode(text, add_special_tokens=False)
            return np.array(encoding.ids, np.int64), np.reshape(encoding.offsets, (-1, 2))
        # Encoding piece by piece would give each piece what some tokenizers put at the start of a text.
        tokenizer, true_ids = self._renamed
        marked = re.sub(f"({self._control.pattern})(?!{_BREAK})", rf"{_REAL}\1", text)
        encoding = tokenizer.encode(marked.replace(_BREAK, ""), add_special_tokens=False)
        codes = np.frombuffer(marked.encode("utf-32-le"), "<u4")
        places = np.append(0, np.cumsum(codes != ord(_REAL)))[np.append(codes != ord(_BREAK), True)]
        ids = [true_ids.get(each, each) for each in encoding.ids]
        return np.array(ids, np.int64), places[np.array(encoding.offsets, np.int64).reshape(-1, 2)]

    def is_added(self, ids: np.ndarray) -> np.ndarray:
        return np.isin(ids, list(self._added.values()))

    def token_id(self, token: str) -> int:
        return self._theirs.convert_tokens_to_ids(token)

    @cached_property
    def _renamed(self) -> tuple[Tokenizer, dict[int, int]]:
        """A tokenizer that knows special tokens only behind `_REAL`, and the true id for each of its added ones."""
        content, true_ids = json.loads(self._tokenizer.to_str()), {}
        for token in content["added_tokens"]:
            token["content"] = (_REAL if token["content"] in self._controls else "") + token["content"]
            true_ids[token["content"]] = token["id"]
        tokenizer = Tokenizer.from_str(json.dumps(content))
        return tokenizer, {id_: true_ids[token.content] for id_, token in tokenizer.get_added_tokens_decoder().items()}

    def _attempt(self, messages: Sequence[Message], variables: dict[str, Any] | None = None) -> str:
        with suppress(ChatError):
            return self.render(messages, variables)
        return ""

    def _turn_ends(self, known: Sequence[str], variables: dict[str, Any] | None) -> list[str]:
        """The tokens at which this template's answers and tool calls stop."""
        added = any_of(token for token in self._added if token.strip())

        def after(answer: Message, *following: Message) -> str:
            """What stands between the answer's text and the next message's."""
            text = self._attempt([_QUESTION, answer, *following], variables).rpartition(MARK)
            return text[2].partition(_NEXT)[0] if text[1] else ""

        def next_tag(last: str, going_on: str) -> list[str]:
            """The token that opens the next message, where that comes directly after the answer."""
            found = going_on.startswith(last.rstrip()) and added.match(going_on.removeprefix(last.rstrip()).lstrip())
            return [found[0]] if found else []

        last, going_on = after(_ANSWER), after(_ANSWER, _QUESTION | {"content": _NEXT})
        closing = added.findall(last)
        # Some templates close the whole conversation too, with a token that no earlier answer has.
        closing = [token for token in closing if token in going_on] or closing
        ranked = sorted(closing, key=lambda token: (token not in known, token not in self._special))
        ends = ranked[:1] or next_tag(last, going_on)

        call = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        last, going_on = after(call), after(call, _RESULT)
        if not any_of([*known, *ends]).search(last):
            final = [token for token in self._special if last.rstrip().endswith(token)]
            ends += final if closing else next_tag(last, going_on)
        return ends
