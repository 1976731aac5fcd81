"""How to generate."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from looped_common.errors import UserError
from looped_common.settings import Settings
from pipeline.model import MAX_LOOPS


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
        return self


def choose(logits: Tensor, settings: GenerationSettings, keys: Sequence[tuple[int, int]]) -> list[int]:
    """One token for each row of `logits`, given its (seed, number of tokens generated before it).

    Sampling takes the argmax under Gumbel noise. A draft and its verifier see the same noise, so accepting a draft
    only where the two agree gives the very tokens that sampling without drafts would.
    """
    scores = logits
    if settings.temperature > 0:
        shifted = logits.double() - logits.amax(-1, keepdim=True)
        noise = torch.stack([_gumbel(key, logits.shape[-1], logits.device) for key in keys])
        scores = _truncate(shifted / settings.temperature, settings.top_k, settings.top_p) + noise
    best, tokens = scores.max(-1)
    chosen = torch.where(best.isfinite(), tokens, -1).tolist()
    if -1 in chosen:
        raise UserError("the model's logits are not finite; use fewer loops, if its weights have not diverged")
    return chosen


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
