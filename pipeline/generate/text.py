"""Text in, text out."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, get_args, overload

import torch
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from data_prep.rows import Message
from looped_common.errors import UserError
from looped_common.settings import validate
from pipeline.generate.casting import cast_for_decoding
from pipeline.generate.decoding import Decoding, Finish, GenerationSettings
from pipeline.inference.loading import load_model, open_model, open_vocabulary, refuse_hidden_state, why_no_exits
from pipeline.runtime.devices import Precision

Prompt = str | list[Message]
CHAT_TOKENS = 512  # the default bound on an answer, which should end by itself
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass
class Completion:
    prompt: Prompt
    seed: int
    text: str = ""  # without the prompt and the end-of-text token
    token_ids: list[int] = field(default_factory=list)
    loops: list[int] = field(default_factory=list)  # for each token
    finish: Finish | None = None
    drafted: int = 0  # proposals that were checked: the accepted ones, and the first wrong one of each draft
    accepted: int = 0


@dataclass(frozen=True)
class NewToken:
    index: int  # of its prompt
    text: str  # empty until a character that spans several tokens is whole
    completion: Completion  # of that prompt, so far


class TextGenerator:
    """A model folder, loaded once. The keyword settings are those of docs/generation.md."""

    def __init__(
        self,
        model: str | PathLike[str],
        device: str | torch.device | None = None,
        precision: Precision = "auto",
        trust_code: bool = False,
        allow_changed_code: bool = False,
    ) -> None:
        if precision not in get_args(Precision):
            raise UserError(f"precision: {precision!r} is unknown; choose from {', '.join(get_args(Precision))}")
        folder = open_model(model)
        self.vocabulary = open_vocabulary(folder, for_chat=True)
        self.tokenizer = self.vocabulary.tokenizer
        device, loaded = choose_device(device), load_model(folder.path, "cpu", trust_code, allow_changed_code)
        refuse_hidden_state(loaded, folder)
        self.model, self._folder = cast_for_decoding(loaded.to(device), precision), folder

    @overload
    def generate(self, prompts: str, **settings: Any) -> Completion: ...
    @overload
    def generate(self, prompts: Sequence[Prompt], **settings: Any) -> list[Completion]: ...

    def generate(self, prompts: str | Sequence[Prompt], **settings: Any) -> Completion | list[Completion]:
        """Continue one prompt, or a list of them as one batch. A prompt in a list may be a conversation."""
        completions = {piece.index: piece.completion for piece in self.stream(prompts, **settings)}
        return completions[0] if isinstance(prompts, str) else [completions[index] for index in sorted(completions)]

    def chat(self, messages: str | Sequence[Message], system: str | None = None, **settings: Any) -> Completion:
        """Answer a conversation, or one message of the user's."""
        return self.generate([as_conversation(messages, system)], **{"max_new_tokens": CHAT_TOKENS} | settings)[0]

    def stream(self, prompts: str | Sequence[Prompt], **settings: Any) -> Iterator[NewToken]:
        """As `generate`, but yields each token as soon as it is chosen."""
        texts = [prompts] if isinstance(prompts, str) else list(prompts)
        ids = [self.encode(text) for text in texts]
        checked = validate(GenerationSettings, settings, "generate")
        if checked.exit_gate is not None and (reason := why_no_exits(self._folder)):
            raise UserError(f"{self._folder.path}: {reason}; use an exit threshold instead")
        return self._pieces(Decoding(self.model, ids, checked, *self.vocabulary.end_ids), texts, ids)

    def _pieces(self, decoding: Decoding, texts: Sequence[Prompt], ids: Sequence[list[int]]) -> Iterator[NewToken]:
        completions = [Completion(text, decoding.seed + index) for index, text in enumerate(texts)]
        writers = [_TextWriter(self.tokenizer, prompt) for prompt in ids]
        for index, choice, finish in decoding:
            completion = completions[index]
            text = writers[index].add([] if finish == "eos" else [choice.token], is_last=finish is not None)
            completion.text += text
            completion.token_ids.append(choice.token)
            completion.loops.append(choice.loops)
            completion.finish = finish
            completion.drafted += choice.accepted is not None
            completion.accepted += bool(choice.accepted)
            yield NewToken(index, text, completion)

    def encode(self, prompt: Prompt) -> list[int]:
        is_chat = isinstance(prompt, list) and all(isinstance(each, dict) and "role" in each for each in prompt)
        text = self.vocabulary.chat.prompt(prompt) if is_chat and isinstance(prompt, list) else prompt
        if not isinstance(text, str) or _SURROGATE.search(text):
            raise UserError(f"a prompt must be valid Unicode text, which {prompt!r:.60} is not")
        return (self.vocabulary.chat.ids if is_chat else self.vocabulary.encode)([text])[0]


def as_conversation(messages: str | Sequence[Message], system: str | None) -> list[Message]:
    first = [] if system is None else [{"role": "system", "content": system}]
    return [*first, *([{"role": "user", "content": messages}] if isinstance(messages, str) else messages)]


class _TextWriter:
    """Decodes new tokens after the ones before them, since a decoder may drop the space that starts a text."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int]) -> None:
        self._tokenizer, self._pending = tokenizer, list[int]()
        # DecodeStream takes a text that ends in U+FFFD for unfinished, and would repeat it.
        self._prompt = prompt[:]
        while tokenizer.decode(self._prompt[-4:], skip_special_tokens=False).endswith("\N{REPLACEMENT CHARACTER}"):
            self._prompt.pop()
        self._stream = DecodeStream(self._prompt)

    def add(self, tokens: list[int], is_last: bool) -> str:
        self._pending += tokens
        try:
            text = self._stream.step(self._tokenizer, tokens)
        except Exception:  # a stray byte has spoilt text already written; tokenizers raises nothing narrower
            self._stream = DecodeStream(self._prompt)
            text = self._stream.step(self._tokenizer, self._pending)
        if text is None and not is_last:
            return ""
        pending, self._pending = self._pending, []
        return text or self._tokenizer.decode(pending, skip_special_tokens=False)


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device. By default a GPU, if there is one."""
    gpus = torch.cuda.device_count()
    known = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
    if name is not None and str(name) not in known:
        raise UserError(f"the device '{name}' is not available; choose from {', '.join(known)}")
    return torch.device(name or ("cuda" if gpus else "cpu"))
