"""Computing the next token's logits with a key/value cache, for generation and for an evaluation's answers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from os.path import commonprefix
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.inference.depths import Depth, ReadOut, Stepwise, read_outs
from pipeline.model import Context, Layout, LoopedLM, Site
from pipeline.model.block import Mask, Window, attend_with
from pipeline.model.cost import as_run
from pipeline.model.state import Part

Tokens = Sequence[Sequence[int]]  # a row for each prompt
MaskRows = Callable[[int], Tensor]  # for a column, the columns up to it that it attends to: bool [batch, column + 1]
_MOST_GROUPS, _FEWEST_ROWS = 4, 12


class Cache:
    """Keys and values by site. The core's entries serve every loop count that reaches them; each count has its coda's.

    A token's column is its position, so rows need no padding in front, and forgetting tokens costs nothing.
    With a `budget`, the core's loops take turns in that many slots, and the cache serves one loop count.
    """

    def __init__(self, rows: int, capacity: int, budget: int | None = None) -> None:
        self._shape, self._budget = (rows, capacity), budget
        self._slots: dict[tuple[str, int, int, int], tuple[Tensor, Tensor]] = {}
        self.aim(slice(0, 0), 0)

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes for slot in self._slots.values() for tensor in slot)

    def aim(self, columns: slice | Tensor, seen: int, rows: slice = slice(None)) -> None:
        """The next pass writes `columns` (a slice, or [batch, length]) of `rows`, and reads their first `seen`."""
        self._columns, self._seen, self._rows = columns, seen, rows

    def update(self, site: Site, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        loop = site.loop % self._budget if self._budget and site.part == "core" else site.loop
        slot = site.part, site.layer, loop, site.repeat
        if slot not in self._slots:
            # Zeros, because a masked NaN in unwritten memory would still spread.
            shape = (self._shape[0], keys.shape[1], self._shape[1], keys.shape[3])
            self._slots[slot] = keys.new_zeros(shape), values.new_zeros(shape)
        all_keys, all_values = (stored[self._rows, :, : self._seen] for stored in self._slots[slot])
        for stored, new in ((all_keys, keys), (all_values, values)):
            if isinstance(self._columns, slice):
                stored[:, :, self._columns] = new  # a batch of one row is broadcast to all rows
            else:
                stored.scatter_(2, self._columns[:, None, :, None].expand_as(new), new)
        return (all_keys, all_values) if len(keys) == len(all_keys) else (all_keys[:1], all_values[:1])

    def swap(self, pairs: Sequence[tuple[int, int]]) -> None:
        if pairs:
            some, others = map(list, zip(*pairs, strict=True))
            device = next(iter(self._slots.values()))[0].device
            targets, sources = torch.tensor([some + others, others + some]).to(device, non_blocking=True)
            for stored in (tensor for slot in self._slots.values() for tensor in slot):
                stored[targets] = stored[sources]


def bring_forward(unfinished: Sequence[int], rows: list[Any], *caches: Cache) -> None:
    """Swap the `unfinished` rows to the front, in `rows` and `caches`, since a decoder feeds only the first rows."""
    count = len(unfinished)
    pairs = list(zip(sorted({*range(count)} - {*unfinished}), (row for row in unfinished if row >= count), strict=True))
    for one, other in pairs:
        rows[one], rows[other] = rows[other], rows[one]
    for cache in caches:
        cache.swap(pairs)


class ExitingCache:
    """A cache for one token a row. A token that has exited reuses each block's last keys and values in deeper loops."""

    def __init__(self, cache: Cache, layout: Layout, loops: int) -> None:
        self._cache, self._layout, self._loops = cache, layout, loops
        self._deepest: dict[tuple[Part, int, int], tuple[Tensor, Tensor]] = {}
        self.left: Tensor | None = None  # bool [batch]

    def update(self, site: Site, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if self.left is not None and (last := self._deepest.get((site.part, site.layer, site.repeat))):
            left = self.left[:, None, None, None]
            keys, values = torch.where(left, last[0], keys), torch.where(left, last[1], values)
        self._deepest[site.part, site.layer, site.repeat] = keys, values
        # The coda has the same slots after whichever loop it runs.
        return self._cache.update(site._replace(loop=self._loops) if site.part == "coda" else site, keys, values)

    def fill(self, done: int) -> bool:
        """Write the slots of the loops after `done`, unless they run a block that has not run yet."""
        passes = {loop: self._layout.layers_of(loop) for loop in range(done, self._loops)}
        sites = [
            Site("core", layer, loop, 0, layers[:at].count(layer))
            for loop, layers in passes.items()
            for at, layer in enumerate(layers)
        ]
        if is_known := all(("core", site.layer, site.repeat) in self._deepest for site in sites):
            for site in sites:
                self._cache.update(site, *self._deepest["core", site.layer, site.repeat])
        return is_known


class Decoder:
    """A loop's state involves no other token, so keys and values are all that must be kept."""

    def __init__(self, model: LoopedLM, depth: Depth, cache: Cache) -> None:
        self.model, self.depth, self.cache = model, depth, cache
        self.loops = depth if isinstance(depth, int) else depth.loops or model.layout.loops
        self.device = model.embed_tokens.weight.device

    @classmethod
    def new(cls, model: LoopedLM, depth: Depth, rows: int, capacity: int) -> "Decoder":
        """With a cache of its own."""
        return cls(model, depth, Cache(rows, capacity, depth.kv_budget if isinstance(depth, Stepwise) else None))

    def advance(self, tokens: Tokens, starts: Sequence[int] | None = None) -> tuple[Tensor, list[int]]:
        """The logits after each row, [batch, vocabulary], and the loops that made them, from one pass over it."""
        found = self._read_out(tokens, starts or [0] * len(tokens))
        ends: Any = slice(None), -1
        if len(set(map(len, tokens))) > 1:
            ends = self._upload([range(len(tokens)), [len(row) - 1 for row in tokens]]).unbind()
        logits = self.model.lm_head(found.hidden[ends])
        return logits, [self.loops] * len(tokens) if found.loops is None else found.loops[ends].tolist()

    def step(self, tokens: Tensor, starts: Sequence[int]) -> tuple[Tensor, Tensor | None]:
        """One new token a row, from the device. Returns the logits and, where tokens differ in them, their loops."""
        found, logits = self._one_token(tokens[:, None], self._context(starts, 1))
        logits = self.model.lm_head(found.hidden[:, 0]) if logits is None else logits
        return logits, None if found.loops is None else found.loops[:, 0]

    def walk(self, input_ids: Tensor, positions: Tensor | None = None, mask: MaskRows | None = None) -> ReadOut:
        """Feed whole rows as `step` would, a column at a time. They may be trees, or hold several documents."""
        columns = []
        for at in range(input_ids.shape[1]):
            context = self._context([at] * len(input_ids), 1)
            if positions is not None and mask is not None:
                places = positions[:, : at + 1]
                context = replace(context, positions=places[:, at:], places=places, mask=mask(at)[:, None, None])
            columns.append(self._one_token(input_ids[:, at, None], context)[0][1:])
        joined: Any = (None if each[0] is None else torch.cat(each, 1) for each in zip(*columns, strict=True))
        return ReadOut(self.depth, *joined)

    def feed(self, tokens: Tokens, starts: Sequence[int]) -> Tensor:
        """The logits after each token, [batch, length, vocabulary]. A row forgets what it held from its start on."""
        return self.model.lm_head(self._read_out(tokens, starts).hidden)

    def store(self, prompts: Tokens, depths: Sequence[Depth], tokens_at_once: int) -> None:
        """Prefill the cache, for all of `depths` in one pass. The prompts' common prefix is computed once."""

        def fill(tokens: Tokens, start: int, rows: slice) -> None:
            if length := max(map(len, tokens)):
                for _ in read_outs(self.model, self._pad(tokens), depths, self._context([start], length, rows)):
                    pass

        longest, shared = max(map(len, prompts)), len(commonprefix(prompts))  # type: ignore[arg-type]  # noqa: RUF071
        if shared < longest / 8:
            shared = 0  # the prefix is too short to be worth a slower kernel for the rest
        fill([prompts[0][:shared]], 0, slice(None))
        size = max(tokens_at_once // max(longest - shared, 1), 1)
        for rows in (slice(first, first + size) for first in range(0, len(prompts), size)):
            fill([prompt[shared:] for prompt in prompts[rows]], shared, rows)

    def store_stepwise(self, prompts: Tokens) -> None:
        """Prefill the cache as if each token of the prompts, which come longest first, had been generated."""
        for at, column in enumerate(self._pad(prompts).T if prompts[0] else ()):
            rows = sum(len(prompt) > at for prompt in prompts)
            self._one_token(column[:rows, None], self._context([at] * rows, 1))

    def _one_token(self, input_ids: Tensor, context: Context) -> tuple[ReadOut, Tensor | None]:
        """The read-out, and the logits if they were needed for it."""
        if isinstance(self.depth, Stepwise) and self.depth.threshold is not None:
            return self._until_settled(input_ids, context, self.depth.threshold, self.depth.min_loops)
        return self._pass(input_ids, context), None

    def _until_settled(
        self, input_ids: Tensor, context: Context, threshold: float, min_loops: int
    ) -> tuple[ReadOut, Tensor]:
        """Loop until KL(p_ℓ ‖ p_{ℓ−1}) < `threshold`."""
        model, cache = self.model, ExitingCache(self.cache, self._layout, self.loops)
        state = model.embed(input_ids, self.loops, replace(context, cache=cache))
        state = model.unroll(state, min(min_loops - 1, self.loops))
        logits = model.lm_head((hidden := model.read_out(state))[:, 0])
        used = torch.full((len(input_ids),), state.loop, device=self.device)
        left = torch.zeros_like(used, dtype=torch.bool)
        while state.loop < self.loops and not (cache.left is not None and left.all() and cache.fill(state.loop)):
            # Rows that have exited go on with the rest, but keep their read-out, keys and values.
            state = model.step(state)
            used += ~left
            hidden = torch.where(left[:, None, None], hidden, model.read_out(state))
            previous, logits = logits, model.lm_head(hidden[:, 0])
            cache.left = left = left | (divergence(logits, previous) < threshold)
        return ReadOut(self.depth, hidden, state.hidden, used[:, None]), logits

    @cached_property
    def _layout(self) -> Layout:
        return as_run(self.model.config)

    def _read_out(self, tokens: Tokens, starts: Sequence[int]) -> ReadOut:
        input_ids = self._pad(tokens)
        return self._pass(input_ids, self._context(starts, input_ids.shape[1]))

    def _pass(self, input_ids: Tensor, context: Context) -> ReadOut:
        depth = self.loops if isinstance(self.depth, Stepwise) else self.depth
        (found,) = read_outs(self.model, input_ids, [depth], context)
        return found

    def _pad(self, tokens: Tokens) -> Tensor:
        """Padding comes last, where causal attention never looks, and later tokens overwrite it."""
        longest = max(map(len, tokens))
        return self._upload([[*row, *[0] * (longest - len(row))] for row in tokens])

    def _context(self, starts: Sequence[int], length: int, rows: slice | None = None) -> Context:
        seen, rows = max(starts) + length, rows or slice(len(starts))
        if min(starts) == max(starts):
            self.cache.aim(slice(starts[0], seen), seen, rows)
            return Context(positions=torch.arange(starts[0], seen, device=self.device)[None], cache=self.cache)
        positions = self._upload(starts)[:, None] + torch.arange(length, device=self.device)
        self.cache.aim(positions, seen, rows)
        mask = torch.arange(seen, device=self.device) <= positions[:, None, :, None]
        if self.device.type == "cpu" and not self.model.config.plugins:  # a plugin may expect a tensor
            ends = [start + length for start in starts]
            return Context(positions=positions, mask=_in_groups(mask, positions, ends), cache=self.cache)
        return Context(positions=positions, mask=mask, cache=self.cache)

    def _upload(self, numbers: Sequence[Any]) -> Tensor:
        return torch.tensor(numbers).to(self.device, non_blocking=True)  # a plain copy would wait for the GPU


def _in_groups(mask: Tensor, positions: Tensor, ends: Sequence[int]) -> Mask:
    """Attention for a few rows at a time, each group only as far as it reaches. A CPU's time goes to reading keys."""
    size = max(math.ceil(len(ends) / _MOST_GROUPS), _FEWEST_ROWS)
    groups = [(slice(first, first + size), max(ends[first : first + size])) for first in range(0, len(ends), size)]
    masks = [mask[rows, :, :, :end].float().log() for rows, end in groups]  # or each call would convert its own

    def attend(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        parts = []
        for (rows, end), own in zip(groups, masks, strict=True):
            reach = Window(window, positions[rows], None) if window else None
            parts.append(attend_with(q[rows], k[rows, :, :end], v[rows, :, :end], own.to(q.dtype), reach))
        return torch.cat(parts)

    return attend


def divergence(logits: Tensor, previous: Tensor) -> Tensor:
    """The KL divergence, clamped at zero against rounding, so that a threshold of zero lets no token exit."""
    terms = F.kl_div(previous.log_softmax(-1), logits.log_softmax(-1), reduction="none", log_target=True)
    return terms.sum(-1).clamp(min=0)


def steps_between_reads(device: torch.device) -> int:
    """A GPU would idle while the host read each token, so it decodes several ahead. Some may go unused at the end."""
    return 8 if device.type == "cuda" else 1
