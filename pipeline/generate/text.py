"""Text in, text out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, get_args, overload

import torch
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from data_prep import load_tokenizer
from looped_common.errors import UserError
from looped_common.settings import validate
from pipeline.generate.decoder import cast_for_decoding
from pipeline.generate.decoding import Decoding, Finish, GenerationSettings
from pipeline.inference.loading import load_model, open_model, why_no_exits
from pipeline.runtime.devices import Precision


@dataclass
class Completion:
    prompt: str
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
        self.tokenizer = load_tokenizer(folder.tokenizer)
        self.eos_id = None if folder.eos_token is None else self.tokenizer.token_to_id(folder.eos_token)
        self._other_end_ids = folder.lineage.get("end_tokens", [])  # an imported model may have several
        loaded = load_model(folder.path, choose_device(device), trust_code, allow_changed_code)
        self.model, self._folder = cast_for_decoding(loaded, precision), folder

    @overload
    def generate(self, prompts: str, **settings: Any) -> Completion: ...
    @overload
    def generate(self, prompts: Sequence[str], **settings: Any) -> list[Completion]: ...

    def generate(self, prompts: str | Sequence[str], **settings: Any) -> Completion | list[Completion]:
        """Continue one prompt, or a list of them as one batch."""
        completions = {piece.index: piece.completion for piece in self.stream(prompts, **settings)}
        return completions[0] if isinstance(prompts, str) else [completions[index] for index in sorted(completions)]

    def stream(self, prompts: str | Sequence[str], **settings: Any) -> Iterator[NewToken]:
        """As `generate`, but yields each token as soon as it is chosen."""
        texts = [prompts] if isinstance(prompts, str) else list(prompts)
        ids = [self._encode(text) for text in texts]
        checked = validate(GenerationSettings, settings, "generate")
        if checked.exit_gate is not None and (reason := why_no_exits(self._folder)):
            raise UserError(f"{self._folder.path}: {reason}; use an exit threshold instead")
        return self._pieces(Decoding(self.model, ids, checked, self.eos_id, *self._other_end_ids), texts)

    def _pieces(self, decoding: Decoding, texts: Sequence[str]) -> Iterator[NewToken]:
        completions = [Completion(text, decoding.seed + index) for index, text in enumerate(texts)]
        writers = [_TextWriter(self.tokenizer, text) for text in texts]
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

    def _encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except (UnicodeEncodeError, AttributeError) as error:
            raise UserError(f"a prompt must be valid Unicode text, which {text!r:.60} is not") from error
        return self.tokenizer.encode(text).ids


class _TextWriter:
    """Decodes new tokens after the ones before them, since a decoder may drop the space that starts a text."""

    def __init__(self, tokenizer: Tokenizer, prompt: str) -> None:
        self._tokenizer, self._pending = tokenizer, list[int]()
        # DecodeStream takes a text that ends in U+FFFD for unfinished, and would repeat it.
        self._prompt = tokenizer.encode(prompt.rstrip("\N{REPLACEMENT CHARACTER}")).ids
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
