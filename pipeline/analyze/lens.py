"""The prediction at each position after each loop. Each is the model's own output at that loop count."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from os.path import commonprefix
from pathlib import Path

import torch
from pydantic import Field
from tokenizers import Tokenizer, decoders

from data_prep import IGNORE, read_task
from looped_common.errors import UserError
from looped_common.settings import Settings
from looped_common.tables import write_csv
from pipeline.generate.decoder import divergence
from pipeline.generate.text import TextGenerator, as_conversation
from pipeline.inference.depths import read_outs
from pipeline.inference.loading import check_fits
from pipeline.model import MAX_LOOPS, LoopedLM
from pipeline.runtime.devices import Precision, chunk_rows
from pipeline.runtime.results import make_output_folder

TABLE, PICTURE = "lens.csv", "lens.png"
_BROKEN = "\N{REPLACEMENT CHARACTER}"
_CONTEXT = 6  # the tokens before one that can change how it reads


class LensRequest(Settings):
    """docs/diagnostics.md describes each key."""

    model: Path
    out: Path | None = None
    prompt: str | None = None
    chat: bool = False
    system: str | None = None
    data: Path | None = None
    difficulty: int | None = None
    item: int = Field(0, ge=0)
    loops: int | None = Field(None, ge=1, le=MAX_LOOPS)
    device: str | None = None
    precision: Precision = "auto"
    trust_code: bool = False
    allow_changed_code: bool = False


@dataclass(frozen=True)
class Prediction:
    """One row of lens.csv. The target is the true next token, or a generated item's label."""

    position: int
    token: str
    loops: int
    top_id: int
    top_token: str
    top_probability: float
    kl: float | None  # from the prediction one loop before, in nats
    target_id: int | None = None
    target_token: str | None = None
    target_rank: int | None = None  # 1 is the likeliest
    target_probability: float | None = None


def look(request: LensRequest) -> tuple[list[Prediction], int]:
    """The predictions, position by position, and K. They go to `request.out` too."""
    if (request.prompt is None) == (request.data is None):
        raise UserError("give either --prompt TEXT, or --data DIR for an item of a generated task")
    if request.data is None and (request.difficulty is not None or request.item):
        raise UserError("--difficulty and --item choose from a generated task, so they need --data")
    if (request.chat and request.data) or (request.system is not None and not request.chat):
        raise UserError("--system needs --chat, and --chat needs --prompt")
    opened = TextGenerator(
        request.model, request.device, request.precision, request.trust_code, request.allow_changed_code
    )
    ids, targets = _read_item(request, opened) if request.data else _read_prompt(request, opened)
    if request.out:
        make_output_folder(request.out)
    model, names = opened.model, _Names(opened.tokenizer, ids, is_text=request.data is None)
    found, most = [], request.loops or model.layout.loops
    for loops, at, (top, top_p, rank, target_p, kl) in _measure(model, ids, targets, most):
        if math.isnan(top_p):
            raise UserError(f"the model's logits are not finite at {loops} loops; use fewer")
        top_token, change = names.after(at, int(top)), kl if loops > 1 else None
        each = Prediction(at, names.given[at], loops, int(top), top_token, top_p, change)
        if (target := targets[at]) != IGNORE:
            each = replace(each, target_id=target, target_token=names.after(at, target))
            each = replace(each, target_rank=int(rank), target_probability=target_p)
        found.append(each)
    found.sort(key=lambda each: each.position)
    if request.out:
        write_csv(request.out / TABLE, list(map(asdict, found)))
    return found, model.layout.loops


def _read_prompt(request: LensRequest, opened: TextGenerator) -> tuple[list[int], list[int]]:
    text, context = str(request.prompt), opened.model.config.context_length
    ids = opened.encode(as_conversation(text, request.system) if request.chat else text)
    if not 0 < len(ids) <= context:
        raise UserError(f"--prompt: has {len(ids):,} tokens, and the model takes from 1 to {context:,}")
    return ids, [*ids[1:], IGNORE]


def _read_item(request: LensRequest, opened: TextGenerator) -> tuple[list[int], list[int]]:
    """By default, of the hardest difficulty that the task trains on. The item ends with its last label."""
    assert request.data
    if not (levels := {level.difficulty: level for level in read_task(request.data)}):
        raise UserError(f"{request.data}: holds no generated task; give text with --prompt instead")
    check_fits(request.data, opened.vocabulary)
    hardest = max(levels, key=lambda difficulty: (levels[difficulty].is_trained, difficulty))
    if (level := levels.get(hardest if request.difficulty is None else request.difficulty)) is None:
        raise UserError(f"--difficulty: choose from {', '.join(map(str, levels))}")
    if request.item >= len(level.inputs):
        raise UserError(f"--item: choose from 0 to {len(level.inputs) - 1}")
    labels = level.labels[request.item]
    length = (labels != IGNORE).nonzero()[0][-1] + 1
    return level.inputs[request.item, :length].tolist(), labels[:length].tolist()


@torch.inference_mode()
def _measure(model: LoopedLM, ids: list[int], targets: list[int], loops: int) -> Iterator[tuple[int, int, list[float]]]:
    """For each loop count and position: the top token and its probability, the target's rank and its, and the KL."""
    device, previous = model.embed_tokens.weight.device, None
    rows, wanted = chunk_rows(model.config.vocab_size, device) // 4, torch.tensor(targets, device=device).clamp(min=0)
    for read_out in read_outs(model, torch.tensor([ids], device=device), range(1, loops + 1)):
        hidden, parts = read_out.hidden[0], []
        for chunk in (slice(start, start + rows) for start in range(0, len(ids), rows)):
            logits = model.lm_head(hidden[chunk])
            p, target = logits.softmax(-1), wanted[chunk, None]
            rank = 1 + (logits > logits.gather(1, target)).sum(-1)
            kl = divergence(logits, logits if previous is None else model.lm_head(previous[chunk]))
            columns = (logits.argmax(-1), p.amax(-1), rank, p.gather(1, target)[:, 0], kl)
            parts += torch.stack([column.double() for column in columns], 1).tolist()
        yield from ((int(read_out.depth), at, numbers) for at, numbers in enumerate(parts))  # type: ignore[arg-type]
        previous = hidden


class _Names:
    """Tokens as text. Many scripts take several tokens for one character, and no such token is text by itself."""

    def __init__(self, tokenizer: Tokenizer, ids: Sequence[int], is_text: bool) -> None:
        self._tokenizer, self._ids, self._is_text = tokenizer, list(ids), is_text
        self.given: list[str] = []
        for end in range(1, len(ids) + 1):
            start = len(self.given)
            if _BROKEN not in (text := self._added(start, ids[start:end])) or end - start == 4 or end == len(ids):
                count = end - start
                self.given += [text] if count == 1 else [f"{text} ({part}/{count})" for part in range(1, count + 1)]

    def after(self, position: int, token: int) -> str:
        """How `token` reads after this position."""
        if self._is_text and self._ids[position + 1 : position + 2] == [token]:
            return self.given[position + 1]
        text = self._added(position + 1, [token])
        return text if text and _BROKEN not in text else self._as_bytes(token)

    def _added(self, start: int, tokens: Sequence[int]) -> str:
        """What `tokens` add to the text before `start`."""
        before = self._ids[max(start - _CONTEXT, 0) : start] if self._is_text else []
        while before and self._tokenizer.decode(before, False).startswith(_BROKEN):
            before = before[1:]  # a decoder with byte fallback would spoil the whole run of bytes
        shorter, longer = (self._tokenizer.decode(each, False) for each in (before, [*before, *tokens]))
        added = longer[len(commonprefix([shorter, longer])) :]  # noqa: RUF071
        return added or (_BROKEN if longer.endswith(_BROKEN) else "")

    def _as_bytes(self, token: int) -> str:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        piece, alphabet = self._tokenizer.id_to_token(token), {char: byte for byte, char in bytes_to_unicode().items()}
        if piece and isinstance(self._tokenizer.decoder, decoders.ByteLevel) and set(piece) <= alphabet.keys():
            return bytes(map(alphabet.__getitem__, piece)).decode(errors="backslashreplace")
        return piece or f"<id {token}>"
