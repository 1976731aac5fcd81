"""The model at one loop count, fed a few tokens at a time, and its cache."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.devices import Precision, expect_changing_shapes, forbid_tf32, resolve_precision
from pipeline.model import Context, LoopedLM, LoopState, Site
from pipeline.model.block import Head, Linear, RMSNorm
from pipeline.model.variants import exit_loop


class Cache:
    """A token's column is its position, so rows need no padding in front, and forgetting tokens costs nothing."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._slots: dict[tuple[str, int, int], tuple[Tensor, Tensor]] = {}
        self._columns: slice | Tensor = slice(0, 0)
        self._seen = 0

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes for slot in self._slots.values() for tensor in slot)

    def aim(self, columns: slice | Tensor, seen: int) -> None:
        """The next pass writes `columns` (a slice for all rows, or [batch, length]) and reads the first `seen`."""
        self._columns, self._seen = columns, seen

    def update(self, site: Site, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        slot = site.part, site.layer, site.loop
        if slot not in self._slots:
            # Zeros, because a masked NaN in unwritten memory would still spread.
            shape = (*keys.shape[:2], self._capacity, keys.shape[3])
            self._slots[slot] = keys.new_zeros(shape), values.new_zeros(shape)
        all_keys, all_values = self._slots[slot]
        for stored, new in ((all_keys, keys), (all_values, values)):
            if isinstance(self._columns, slice):
                stored[:, :, self._columns] = new
            else:
                stored.scatter_(2, self._columns[:, None, :, None].expand_as(new), new)
        return all_keys[:, :, : self._seen], all_values[:, :, : self._seen]

    def keep(self, rows: list[int]) -> None:
        for slot, (keys, values) in self._slots.items():
            self._slots[slot] = keys[rows], values[rows]


class ExitingCache:
    """For one token a row. A token that has left offers its last loop's keys and values at all deeper loops."""

    def __init__(self, cache: Cache, loops: int) -> None:
        self._cache, self._loops = cache, loops
        self._deepest: dict[int, tuple[Site, Tensor, Tensor]] = {}  # by core layer
        self.left: Tensor | None = None  # bool [batch]

    def update(self, site: Site, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if site.part == "core":
            if self.left is not None:
                left, (_, last_keys, last_values) = self.left[:, None, None, None], self._deepest[site.layer]
                keys, values = torch.where(left, last_keys, keys), torch.where(left, last_values, values)
            self._deepest[site.layer] = site, keys, values
        # The coda has the same slots after whichever loop it runs.
        return self._cache.update(site._replace(loop=self._loops) if site.part == "coda" else site, keys, values)

    def fill(self) -> None:
        """Write the slots of the loops that no row ran."""
        for site, keys, values in self._deepest.values():
            for loop in range(site.loop + 1, self._loops):
                self._cache.update(site._replace(loop=loop), keys, values)


class Decoder:
    """History injection, gates and noise involve no other token, so keys and values are all that must be kept."""

    def __init__(self, model: LoopedLM, loops: int, capacity: int) -> None:
        self.model, self.loops = model, loops
        self.device = model.lm_head.weight.device
        self.cache = Cache(capacity)

    def prefill(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        """The logits after each prompt, [batch, vocabulary]."""
        state = self.model.unroll(self._embed(prompts, [0] * len(prompts)))
        return self.model.lm_head(self.model.read_out(state)[self._ends(prompts)])

    def feed(self, tokens: Sequence[Sequence[int]], starts: Sequence[int]) -> Tensor:
        """The logits after each token, [batch, length, vocabulary]. A row forgets what it held from its start on."""
        return self.model.lm_head(self.model.read_out(self.model.unroll(self._embed(tokens, starts))))

    def feed_through_gate(
        self, tokens: Sequence[Sequence[int]], starts: Sequence[int], threshold: float
    ) -> tuple[Tensor, list[int]]:
        """The logits after each row, from the loop that the exit gate picks, and those loops. All loops run."""
        state, ends, each_loop = self._embed(tokens, starts), self._ends(tokens), []
        while state.loop < self.loops:
            state = self.model.step(state)
            each_loop.append(self.model.read_out(state)[ends])
        read_outs = torch.stack(each_loop)
        used = exit_loop(self.model.variant.exit_logit(read_outs), threshold)  # type: ignore[arg-type]
        return self.model.lm_head(read_outs[used - 1, ends[0]]), used.tolist()

    def feed_until_settled(
        self, tokens: Sequence[int], starts: Sequence[int], threshold: float, min_loops: int
    ) -> tuple[Tensor, list[int]]:
        """One token a row, looped until KL(p_ℓ ‖ p_{ℓ−1}) < `threshold`. Returns the logits and each row's loops."""
        cache = ExitingCache(self.cache, self.loops)
        input_ids = self._upload(tokens)[:, None]
        state = self.model.embed(input_ids, self.loops, replace(self._context(starts, 1), cache=cache))
        state = self.model.unroll(state, min(min_loops - 1, self.loops))
        logits = self.model.lm_head(self.model.read_out(state)[:, 0])
        used = torch.full((len(tokens),), state.loop, device=self.device)
        left = torch.zeros_like(used, dtype=torch.bool)
        while state.loop < self.loops and (cache.left is None or not left.all()):
            stepped = self.model.step(state)
            # Rows that have left stand still, so the coda gives them the same logits, keys and values again.
            state = replace(stepped, hidden=torch.where(left[:, None, None], state.hidden, stepped.hidden))
            used += ~left
            previous, logits = logits, self.model.lm_head(self.model.read_out(state)[:, 0])
            cache.left = left = left | (_divergence(logits, previous) < threshold)
        cache.fill()
        return logits, used.tolist()

    def _embed(self, tokens: Sequence[Sequence[int]], starts: Sequence[int]) -> LoopState:
        longest = max(map(len, tokens))
        # Padding comes last, where causal attention never looks, and later tokens overwrite it.
        input_ids = self._upload([[*row, *[0] * (longest - len(row))] for row in tokens])
        return self.model.embed(input_ids, self.loops, self._context(starts, longest))

    def _ends(self, tokens: Sequence[Sequence[int]]) -> tuple[Tensor, ...]:
        """The index of each row's last token."""
        return self._upload([range(len(tokens)), [len(row) - 1 for row in tokens]]).unbind()

    def _context(self, starts: Sequence[int], length: int) -> Context:
        seen = max(starts) + length
        if min(starts) == max(starts):
            self.cache.aim(slice(starts[0], seen), seen)
            return Context(positions=torch.arange(starts[0], seen, device=self.device)[None], cache=self.cache)
        positions = self._upload(starts)[:, None] + torch.arange(length, device=self.device)
        self.cache.aim(positions, seen)
        mask = torch.arange(seen, device=self.device) <= positions[:, None, :, None]
        return Context(positions=positions, mask=mask, cache=self.cache)

    def _upload(self, numbers: Sequence[Any]) -> Tensor:
        return torch.tensor(numbers).to(self.device, non_blocking=True)  # a plain copy would wait for the GPU


def _divergence(logits: Tensor, previous: Tensor) -> Tensor:
    """Never below zero, whatever the rounding, so that a threshold of zero lets no token leave."""
    terms = F.kl_div(previous.log_softmax(-1), logits.log_softmax(-1), reduction="none", log_target=True)
    return terms.sum(-1).clamp(min=0)


def cast_for_decoding(model: LoopedLM, precision: Precision) -> LoopedLM:
    """Changes `model` in place. It then computes what it did under autocast, without needing it."""
    expect_changing_shapes()
    forbid_tf32()
    is_bf16 = resolve_precision(precision, model.lm_head.weight.device) == "bf16"
    for name, module in list(model.named_modules()):
        if not name.startswith(("prelude.", "core.", "coda.", "lm_head")):
            continue  # the embedding, the adapters and the final norm stay as they are
        if is_bf16:
            _round_matrix(module)
        else:
            model.set_submodule(name, _without_casts(module))
    return model


def _round_matrix(module: nn.Module) -> None:
    # A CPU's head multiplies in fp32, so it would widen a rounded matrix again for every token.
    if type(module) is Linear or (type(module) is Head and module.weight.is_cuda):
        # New parameters, so that an embedding tied to the head is not rounded with it.
        for name, parameter in list(module.named_parameters()):
            setattr(module, name, nn.Parameter(parameter.detach().bfloat16()))


def _without_casts(module: nn.Module) -> nn.Module:
    """torch's layer with the same weights. In fp32 our casts do nothing, yet take a tenth of a small model's time."""
    plain: nn.Module
    with torch.device("meta"):
        if type(module) is Linear or type(module) is Head:  # a plugin's subclass may compute something else
            plain = nn.Linear(module.in_features, module.out_features, bias=False)
        elif type(module) is RMSNorm and module.weight is not None:
            plain = nn.RMSNorm(len(module.weight), module.eps)
        else:
            return module
    for name, parameter in module.named_parameters():
        setattr(plain, name, parameter)
    return plain
