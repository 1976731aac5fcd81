"""The model at one loop count, fed a few tokens at a time."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.model import Context, LoopedLM
from pipeline.serve.cache import Cache, ExitingCache


class Decoder:
    """History injection, gates and noise involve no other token, so keys and values are all that must be kept."""

    def __init__(self, model: LoopedLM, loops: int, capacity: int) -> None:
        self.model, self.loops = model, loops
        self.device = model.lm_head.weight.device
        self.cache = Cache(model.layout, loops, capacity)

    def prefill(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        """The logits after each prompt, [batch, vocabulary]."""
        longest = max(map(len, prompts))
        # Padding comes last, where causal attention never looks, and later tokens overwrite it.
        hidden = self._run([[*prompt, *[0] * (longest - len(prompt))] for prompt in prompts], [0] * len(prompts))
        return self._logits(hidden[list(range(len(prompts))), [len(prompt) - 1 for prompt in prompts]])

    def feed(self, tokens: Sequence[Sequence[int]], starts: Sequence[int]) -> Tensor:
        """The logits after each token, [batch, length, vocabulary]. A row forgets what it held from its start on."""
        return self._logits(self._run(tokens, starts))

    def feed_until_settled(
        self, tokens: Sequence[int], starts: Sequence[int], threshold: float, min_loops: int
    ) -> tuple[Tensor, list[int]]:
        """One token a row, looped until KL(p_ℓ ‖ p_{ℓ−1}) < `threshold`. Returns the logits and each row's loops."""
        cache = ExitingCache(self.cache)
        input_ids = torch.tensor(tokens, device=self.device)[:, None]
        state = self.model.embed(input_ids, self.loops, replace(self._context(starts, 1), cache=cache))
        state = self.model.unroll(state, min(min_loops - 1, self.loops))
        logits = self._logits(self.model.read_out(state)[:, 0])
        used = torch.full((len(tokens),), state.loop, device=self.device)
        left = torch.zeros_like(used, dtype=torch.bool)
        while state.loop < self.loops and not left.all():
            stepped = self.model.step(state)
            # Rows that have left stand still, so the coda gives them the same logits, keys and values again.
            state = replace(stepped, hidden=torch.where(left[:, None, None], state.hidden, stepped.hidden))
            used += ~left
            previous, logits = logits, self._logits(self.model.read_out(state)[:, 0])
            cache.left = left = left | (_divergence(logits, previous) < threshold)
        cache.fill(self.loops)
        return logits, used.tolist()

    def _run(self, tokens: Sequence[Sequence[int]], starts: Sequence[int]) -> Tensor:
        input_ids = torch.tensor(tokens, device=self.device)
        state = self.model.embed(input_ids, self.loops, self._context(starts, input_ids.shape[1]))
        return self.model.read_out(self.model.unroll(state))

    def _context(self, starts: Sequence[int], length: int) -> Context:
        seen = max(starts) + length
        if min(starts) == max(starts):
            self.cache.aim(slice(starts[0], seen), seen)
            return Context(positions=torch.arange(starts[0], seen, device=self.device)[None], cache=self.cache)
        positions = torch.tensor(starts, device=self.device)[:, None] + torch.arange(length, device=self.device)
        self.cache.aim(positions, seen)
        mask = torch.arange(seen, device=self.device) <= positions[:, None, :, None]
        return Context(positions=positions, mask=mask, cache=self.cache)

    def _logits(self, hidden: Tensor) -> Tensor:
        return self.model.lm_head(hidden).float()


def _divergence(logits: Tensor, previous: Tensor) -> Tensor:
    """Never below zero, whatever the rounding, so that a threshold of zero lets no token leave."""
    terms = F.kl_div(previous.log_softmax(-1), logits.log_softmax(-1), reduction="none", log_target=True)
    return terms.sum(-1).clamp(min=0)
