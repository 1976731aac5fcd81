"""Text in, text out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, get_args, overload

import torch
from tokenizers import Tokenizer

from data_prep import load_tokenizer
from looped_common.errors import UserError
from looped_common.settings import validate
from pipeline.devices import Precision
from pipeline.generate.decoder import cast_for_decoding
from pipeline.generate.decoding import Decoding, Finish
from pipeline.generate.settings import GenerationSettings
from pipeline.model import ModelFolder, load_model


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
class Piece:
    """One new token."""

    index: int  # of its prompt
    text: str  # empty until a character that spans several tokens is whole
    completion: Completion  # of that prompt, so far


class TextGenerator:
    """A model folder, loaded once. The keyword settings are those of docs/generation.md."""

    def __init__(
        self, model: str | PathLike[str], device: str | torch.device | None = None, precision: Precision = "auto"
    ) -> None:
        if precision not in get_args(Precision):
            raise UserError(f"precision: {precision!r} is unknown; choose from {', '.join(get_args(Precision))}")
        folder = ModelFolder.open(model)
        self.tokenizer = load_tokenizer(folder.tokenizer)
        self.eos_id = None if folder.eos_token is None else self.tokenizer.token_to_id(folder.eos_token)
        self.model = cast_for_decoding(load_model(folder.path, choose_device(device)), precision)

    @overload
    def generate(self, prompts: str, **settings: Any) -> Completion: ...
    @overload
    def generate(self, prompts: Sequence[str], **settings: Any) -> list[Completion]: ...

    def generate(self, prompts: str | Sequence[str], **settings: Any) -> Completion | list[Completion]:
        """Continue one prompt, or a list of them as one batch."""
        completions = {piece.index: piece.completion for piece in self.stream(prompts, **settings)}
        return completions[0] if isinstance(prompts, str) else [completions[index] for index in sorted(completions)]

    def stream(self, prompts: str | Sequence[str], **settings: Any) -> Iterator[Piece]:
        """As `generate`, but yields each token as soon as it is chosen."""
        texts = [prompts] if isinstance(prompts, str) else list(prompts)
        ids = [self._encode(text) for text in texts]
        decoding = Decoding(self.model, ids, validate(GenerationSettings, settings, "generate"), self.eos_id)
        return self._pieces(decoding, texts, ids)

    def _pieces(self, decoding: Decoding, texts: Sequence[str], ids: Sequence[list[int]]) -> Iterator[Piece]:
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
            yield Piece(index, text, completion)

    def _encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except (UnicodeEncodeError, AttributeError) as error:
            raise UserError(f"a prompt must be valid Unicode text, which {text!r:.60} is not") from error
        return self.tokenizer.encode(text).ids


class _TextWriter:
    """Decodes new tokens after the ones before them, since a decoder may drop the space that starts a text."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int]) -> None:
        self._tokenizer, self._written = tokenizer, prompt
        self._pending: list[int] = []

    def add(self, tokens: list[int], is_last: bool) -> str:
        self._pending += tokens
        before, after = (
            self._tokenizer.decode(ids, skip_special_tokens=False)
            for ids in (self._written, self._written + self._pending)
        )
        if not is_last and (len(after) <= len(before) or after.endswith("\N{REPLACEMENT CHARACTER}")):
            return ""
        self._written, self._pending = self._pending, []
        return after[len(before) :]


def choose_device(name: str | torch.device | None) -> torch.device:
    """By default a GPU, if there is one."""
    gpus = torch.cuda.device_count()
    known = ["cpu", *["cuda"] * bool(gpus), *(f"cuda:{index}" for index in range(gpus))]
    if name is not None and str(name) not in known:
        raise UserError(f"the device '{name}' is not available; choose from {', '.join(known)}")
    return torch.device(name or ("cuda" if gpus else "cpu"))
