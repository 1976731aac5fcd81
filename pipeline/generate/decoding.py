"""From prompts to new tokens: plainly, with early exit, or with drafts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from looped_common.errors import UserError
from looped_common.settings import Settings
from pipeline.generate.decoder import Decoder, bring_forward, steps_between_reads
from pipeline.inference.depths import Depth, Exit, Stepwise, within_budget
from pipeline.model import MAX_LOOPS, LoopedLM

NO_EARLY_EXIT = (
    "early exit is not possible with a time-conditioned model: its gates depend on the total loop count, "
    "which is fixed before the first loop"
)


class GenerationSettings(Settings):
    """docs/generation.md describes each key."""

    loops: int | None = Field(default=None, ge=1, le=MAX_LOOPS)
    max_new_tokens: int = Field(default=64, ge=1)
    ignore_eos: bool = False

    temperature: float = Field(default=0, ge=0)
    top_k: int | None = Field(default=None, ge=1)
    top_p: float = Field(default=1, gt=0, le=1)
    seed: int | None = Field(default=None, ge=0)

    exit_threshold: float | None = Field(default=None, ge=0)
    exit_min_loops: int = Field(default=2, ge=2)
    exit_gate: float | None = Field(default=None, ge=0, le=1)

    kv_budget: int | None = Field(default=None, ge=1)

    draft_loops: int | None = Field(default=None, ge=1)
    draft_tokens: int = Field(default=4, ge=1)

    @model_validator(mode="after")
    def _no_setting_is_idle(self) -> Self:
        if self.temperature == 0 and (self.top_k is not None or self.top_p < 1):
            raise ValueError("top-k and top-p apply to sampling; also set a temperature above 0, such as 1")
        defaults = {key: field.default for key, field in GenerationSettings.model_fields.items()}
        if self.exit_threshold is None and self.exit_min_loops != defaults["exit_min_loops"]:
            raise ValueError("the fewest loops apply to early exit; also set an exit threshold, such as 0.001")
        if self.draft_loops is None and self.draft_tokens != defaults["draft_tokens"]:
            raise ValueError("draft tokens apply to speculative decoding; also set the draft's loops")
        if self.exit_threshold is not None and self.draft_loops is not None:
            raise ValueError("early exit is an approximation and speculative decoding is exact; choose one of them")
        if self.kv_budget is not None and (self.draft_loops is not None or self.exit_gate is not None):
            raise ValueError("drafts and the exit gate are exact and a cache budget is not; choose one of them")
        if self.exit_gate is not None and (self.exit_threshold is not None or self.draft_loops is not None):
            raise ValueError("the exit gate cannot be combined with an exit threshold or drafts; choose one of them")
        return self

    def depth(self, loops: int) -> Depth:
        if self.exit_threshold is not None:
            return Stepwise(loops, self.kv_budget, self.exit_threshold, self.exit_min_loops)
        return within_budget(loops, self.kv_budget) if self.exit_gate is None else Exit(self.exit_gate, loops)


_NOT_FINITE = -1


def choose(logits: Tensor, settings: GenerationSettings, keys: Sequence[tuple[int, int]]) -> Tensor:
    """One token for each row of `logits`, given its (seed, number of tokens generated before it), or `_NOT_FINITE`.

    Sampling takes the argmax under Gumbel noise. A draft and its verifier see the same noise, so accepting a draft
    only where the two agree gives the very tokens that sampling without drafts would.
    """
    scores = logits
    if settings.temperature > 0:
        shifted = logits.double() - logits.amax(-1, keepdim=True)
        noise = torch.stack([_gumbel(key, logits.shape[-1], logits.device) for key in keys])
        scores = _truncate(shifted / settings.temperature, settings.top_k, settings.top_p) + noise
    best, tokens = scores.max(-1)
    return tokens.where(best.isfinite(), _NOT_FINITE)


def _truncate(scores: Tensor, top_k: int | None, top_p: float) -> Tensor:
    if top_k is not None and top_k < scores.shape[-1]:
        scores = scores.masked_fill(scores < scores.topk(top_k).values[:, -1:], -torch.inf)
    if top_p < 1:
        probabilities, order = scores.softmax(-1).sort(descending=True, stable=True)
        beyond = probabilities.cumsum(-1) - probabilities >= top_p
        scores = scores.masked_fill(beyond.scatter(-1, order, beyond), -torch.inf)
    return scores


def _gumbel(key: tuple[int, int], size: int, device: torch.device) -> Tensor:
    generator = torch.Generator(device).manual_seed(int(np.random.SeedSequence(key).generate_state(1, np.uint64)[0]))
    return -torch.empty(size, dtype=torch.float64, device=device).exponential_(generator=generator).log()


Finish = Literal["eos", "length", "context"]


class Choice(NamedTuple):
    token: int
    loops: int
    accepted: bool | None = None  # whether a draft proposed this very token; None if there was no proposal


class Step(NamedTuple):
    prompt: int  # its place in the batch
    choice: Choice
    finish: Finish | None  # set on a prompt's last token


@dataclass
class _Row:
    prompt: int
    seed: int
    tokens: list[int]  # the prompt's and the new ones. The cache holds all but the last
    allowed: int
    generated: int = 0


class Decoding:
    """One batch. Bad input is refused at once; the work happens while iterating."""

    def __init__(
        self, model: LoopedLM, prompts: Sequence[Sequence[int]], settings: GenerationSettings, *end_ids: int | None
    ) -> None:
        self.settings, self.loops = settings, settings.loops or model.layout.loops
        self._end_ids = () if settings.ignore_eos else end_ids
        _check(model, prompts, settings, self.loops)
        self.seed = int(torch.randint(2**31, ())) if settings.seed is None else settings.seed
        room = [min(settings.max_new_tokens, model.config.context_length - len(prompt)) for prompt in prompts]
        self._rows = [_Row(i, self.seed + i, list(prompt), room[i]) for i, prompt in enumerate(prompts)]

        capacity = max(len(row.tokens) + row.allowed for row in self._rows)
        self._draft = None
        if settings.draft_loops is not None:
            capacity += min(settings.draft_tokens, max(room))  # a row near its end drafts along with the others
            self._draft = Decoder.new(model, settings.draft_loops, len(prompts), capacity)
        self._target = Decoder.new(model, settings.depth(self.loops), len(prompts), capacity)
        self._caches = [decoder.cache for decoder in (self._target, self._draft) if decoder]

    @property
    def cache_bytes(self) -> int:
        return sum(cache.bytes for cache in self._caches)

    @torch.inference_mode()
    def __iter__(self) -> Iterator[Step]:
        prompts = [row.tokens for row in self._rows]
        if self._draft:
            self._draft.advance(prompts)
        logits, loops = self._target.advance(prompts)
        choices = [[Choice(*pair)] for pair in zip(self._choose(logits).tolist(), loops, strict=True)]
        while True:
            unfinished = []
            for index, row in enumerate(self._rows):
                for choice in choices[index]:
                    finish = self._append(row, choice.token)
                    yield Step(row.prompt, choice, finish)
                    if finish:
                        break
                else:
                    unfinished.append(index)
            if not unfinished:
                return
            bring_forward(unfinished, self._rows, *self._caches)
            del self._rows[len(unfinished) :]
            choices = self._speculate(self._draft) if self._draft else self._advance()

    def _advance(self) -> list[list[Choice]]:
        """A few steps, each fed from the last on the device."""
        rows, device, steps = self._rows, self._target.device, []
        tokens = torch.tensor([row.tokens[-1] for row in rows]).to(device, non_blocking=True)
        for ahead in range(min(steps_between_reads(device), *(row.allowed - row.generated for row in rows))):
            logits, loops = self._target.step(tokens.clamp(min=0), [len(row.tokens) - 1 + ahead for row in rows])
            tokens = self._choose(logits, ahead)
            steps.append(torch.stack((tokens, torch.full_like(tokens, self.loops) if loops is None else loops), 1))
        return [[Choice(*pair) for pair in row] for row in torch.stack(steps, 1).tolist()]

    def _speculate(self, draft: Decoder) -> list[list[Choice]]:
        """Draft a few tokens, then keep the full model's own choices up to the first that differs from the draft."""
        count = min(self.settings.draft_tokens, max(row.allowed - row.generated for row in self._rows) - 1)
        starts = [len(row.tokens) - 1 for row in self._rows]
        runs = [row.tokens[-1:] for row in self._rows]
        for ahead in range(count):
            if ahead == 0:
                # The draft has not seen its own last proposal, which the row may have accepted.
                logits = draft.feed([row.tokens[-2:] for row in self._rows], [start - 1 for start in starts])
            else:
                logits = draft.feed([run[-1:] for run in runs], [start + ahead for start in starts])
            for run, token in zip(runs, self._choose(logits[:, -1], ahead).clamp(min=0).tolist(), strict=True):
                run.append(token)

        logits = self._target.feed(runs, starts)
        choices: list[list[Choice]] = [[] for _ in runs]
        agreeing = list(range(len(runs)))
        for ahead in range(count + 1):
            tokens = self._choose(logits[:, ahead], ahead).tolist()
            for index in agreeing:
                accepted = tokens[index] == runs[index][ahead + 1] if ahead < count else None
                choices[index].append(Choice(tokens[index], self.loops, accepted))
            agreeing = [index for index in agreeing if choices[index][-1].accepted]
            if not agreeing:
                break
        return choices

    def _choose(self, logits: Tensor, ahead: int = 0) -> Tensor:
        return choose(logits, self.settings, [(row.seed, row.generated + ahead) for row in self._rows])

    def _append(self, row: _Row, token: int) -> Finish | None:
        if token == _NOT_FINITE:
            raise UserError("the model's logits are not finite; use fewer loops, if its weights have not diverged")
        row.tokens.append(token)
        row.generated += 1
        if token in self._end_ids:
            return "eos"
        if row.generated < row.allowed:
            return None
        return "length" if row.allowed == self.settings.max_new_tokens else "context"


def _check(model: LoopedLM, prompts: Sequence[Sequence[int]], settings: GenerationSettings, loops: int) -> None:
    if settings.exit_threshold is not None and model.is_time_conditioned:
        raise UserError(f"{NO_EARLY_EXIT}; use fewer loops, or speculative decoding")
    if settings.exit_gate is not None and not model.config.has_exit_gate:
        raise UserError(f"model.variant {model.config.variant} has no exit gate, as ouro has; use an exit threshold")
    if settings.draft_loops is not None and settings.draft_loops >= loops:
        raise UserError(f"a draft must use fewer loops than the {loops} that verify it, not {settings.draft_loops}")
    if not prompts:
        raise UserError("there is no prompt; give at least one")
    context = model.config.context_length
    for number, prompt in enumerate(prompts, 1):
        name = "the prompt" if len(prompts) == 1 else f"prompt {number}"
        if not prompt:
            raise UserError(f"{name} is empty; the model has no start token, so it needs some text to continue")
        if len(prompt) >= context:
            raise UserError(
                f"{name} is too long: its {len(prompt):,} tokens leave no room in the model's context of {context:,}"
            )
