"""Choosing a token. The choice is a function of the logits, the row's seed and the token's place alone."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from looped_common.errors import UserError
from pipeline.serve.settings import GenerationSettings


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
