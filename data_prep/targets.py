"""A conversation's targets: what the model must write after each generation prompt, through the token that stops it.

They are found by comparing what the template renders for the conversation and for its beginnings, so the template need
not mark them. Some templates rewrite earlier turns, by dropping old reasoning or moving the system prompt. A marker in
a neighbouring message then shows where two renderings line up.
"""

import copy
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from data_prep.chat import MARK, Chat, ChatError, any_of
from data_prep.manifest import IGNORE
from data_prep.rows import Message
from looped_common.progress import warn_once

Renderer = Callable[[list[Message]], str]


class _Answer(NamedTuple):
    start: int
    stop: int
    unwritten_end: str | None  # the token that must follow it, where the text goes on without one


def label_conversation(chat: Chat, messages: list[Message], variables: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """The conversation's ids, and what each position must predict."""
    variables = chat.as_text(variables)
    conversation = _Conversation(chat, chat.messages_as_text(messages), variables)
    ids, places = chat.encode(conversation.text)
    labels, is_added = np.full(len(ids), IGNORE), chat.is_added(ids)
    conversation.check_nothing_is_dropped()
    for at, message in enumerate(messages):
        if message["role"] == "assistant" and message.get("weight", 1):
            start, stop, unwritten_end = conversation.answer(at)
            # A token that joins the prompt's last space to the answer is written. A tag that swallows one is given.
            is_written = np.where(is_added, places[:, 0] + 1, places[:, 1]) > start
            is_before_end = places[:, 0] < stop
            targets = np.flatnonzero((is_written & is_before_end)[1:])
            labels[targets] = ids[targets + 1]
            if unwritten_end and is_before_end.any():
                labels[np.flatnonzero(is_before_end)[-1]] = chat.token_id(unwritten_end)
    return ids, labels


class _Conversation:
    def __init__(self, chat: Chat, messages: list[Message], variables: dict[str, Any]) -> None:
        self._chat, self._messages, self._variables = chat, messages, variables
        self._end = any_of(chat.end_tokens)
        self.text = self._render(messages)

    def check_nothing_is_dropped(self) -> None:
        """A model must not learn to answer what it was never shown. Some templates drop a system prompt on purpose."""
        messages, text = self._messages, self.text.lower()
        last = max((at for at, each in enumerate(messages) if each["role"] == "assistant"), default=0)
        for at, message in enumerate(messages[:last]):
            if message["role"] not in ("system", "assistant") and not _shows(text, message["content"]):
                raise ChatError(f"the chat template leaves out message {at + 1}, whose role is '{message['role']}'")
        reasoning = messages[last].get("reasoning_content") or str(messages[last]["content"]).rpartition("</think>")[0]
        if last == len(messages) - 1 and not _shows(text, reasoning):
            warn_once("the chat template leaves out the reasoning of a last answer, so the model will not learn it")

    def answer(self, at: int) -> _Answer:
        """Where message number `at` lies in the text."""
        messages, own = self._messages, self._messages[: at + 1]
        # Rendered as the last message, an answer shows all that the model writes before it stops.
        alone = self.text if own == messages else self._render(own)
        begins = self._start(own, alone, at)
        closing = self._end.search(alone, begins)
        ends = closing.start() if closing else len(alone)
        _check_written(messages[at], alone[begins:ends])
        if self.text.startswith(alone[:ends]):
            start, stop = begins, ends
        else:
            start, stop = self._start(messages, self.text, at), self._stop_if_rewritten(at)
        lacks_text = "tool_calls" in own[-1] and not _shows(self.text[start:stop].lower(), own[-1]["content"])
        if lacks_text and MARK in self._render([*own[:-1], own[-1] | {"content": MARK}, *messages[at + 1 :]]):
            raise ChatError(f"the chat template writes the text of message {at + 1} apart from its tool calls")
        if found := re.compile(rf"\s*({self._end.pattern})").match(self.text, stop):
            return _Answer(start, found.end(), None)
        return _Answer(start, stop, closing[0] if closing else self._chat.end_tokens[0])

    def _start(self, messages: list[Message], text: str, at: int) -> int:
        """Where the generation prompt for message `at` ends in `text`, the rendering of `messages`."""

        def prompt_of(messages: list[Message]) -> str:
            return self._chat.render(messages[:at], self._variables, add_generation_prompt=True)

        prompt = None
        with suppress(ChatError):  # a template may refuse a conversation in which the user has not spoken yet
            prompt = prompt_of(messages)
            place, rest = (
                (0, prompt) if text.startswith(prompt.rstrip()) else self._line_up(messages, at - 1, prompt_of)
            )
            if text.startswith(rest.rstrip(), place):
                return place + _in_common(text[place:], rest)
        if prompt is not None and at == len(self._messages) - 1:
            raise ChatError(
                f"the chat template's generation prompt ends in {prompt[-40:]!r}, but it writes the last answer after "
                "something else, so the model would never train on the prompt that it gets"
            )
        blanked = self._render([*messages[:at], {"role": "assistant", "content": MARK}, *messages[at + 1 :]])
        if MARK not in blanked:
            raise ChatError(f"the chat template leaves out message {at + 1}, an answer")
        return _in_common(text, blanked.partition(MARK)[0])

    def _stop_if_rewritten(self, at: int) -> int:
        place, rest = self._line_up(self._messages, at, lambda messages: self._render(messages[: at + 1]))
        return place + _in_common(self.text[place:], self._end.split(rest)[0])

    def _line_up(self, messages: list[Message], at: int, other: Renderer) -> tuple[int, str]:
        """Where the text of message `at` ends in the rendering of `messages`, and what follows it in the `other`."""
        marked = [*messages[:at], _marked(messages[at]), *messages[at + 1 :]]
        (_, found, after), (_, also, rest) = (each(marked).partition(MARK) for each in (self._render, other))
        if not (found and also):
            raise ChatError(f"the chat template leaves out message {at + 1}")
        text, after, rest = self._render(messages), after.replace(MARK, ""), rest.replace(MARK, "")
        # A template may write a line break after a message only if it has text, as it has with the marker.
        extra = len(after) - _in_common(text[::-1], after[::-1])
        if after[:extra].strip():
            raise ChatError(f"the chat template rewrites message {at + 1} beyond recognition")
        return len(text) - len(after) + extra, rest[extra:]

    def _render(self, messages: list[Message]) -> str:
        return self._chat.render(messages, self._variables)


def _functions(message: Message) -> list[dict[str, Any]]:
    functions = (call.get("function", call) for call in message.get("tool_calls", ()))
    return [each for each in functions if isinstance(each, dict) and isinstance(each.get("name"), str)]


def _marked(message: Message) -> Message:
    """The message with a marker after its last text."""
    message = copy.deepcopy(message)
    if functions := _functions(message):
        functions[-1]["name"] += MARK
    else:
        message["content"] = message["content"] + MARK if isinstance(message["content"], str) else MARK
    return message


def _check_written(message: Message, written: str) -> None:
    # Some templates print names through `tojson`, which escapes all but ASCII.
    names = [each["name"] for each in _functions(message) if each["name"].isascii()]
    if missing := [name for name in names if name not in written]:
        raise ChatError(f"the chat template leaves out the call of the tool {missing[0]}")
    ending = "" if "tool_calls" in message else message["content"].rpartition(">")[2]  # reasoning may be dropped
    if (ending.strip() and not written.strip()) or not _shows(written.lower(), ending):
        raise ChatError("the chat template does not write the answer between its generation prompt and an end token")


def _shows(text: str, content: Any) -> bool:
    """Whether the lower-case `text` has the content's last ASCII word, which no trimming or escaping changes."""
    return not isinstance(content, str) or all(word in text for word in re.findall("[a-z0-9]+", content.lower())[-1:])


def _in_common(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 (characters are meant)
