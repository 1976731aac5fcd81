"""Greedy answers at many loop counts. The prompts pass through the model once for all of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from pipeline.devices import autocast, resolve_precision
from pipeline.evaluate.depths import Depth, Exit, read_outs
from pipeline.evaluate.scorer import Scorer
from pipeline.evaluate.work import ByDepth
from pipeline.model import Context, Site

Prompt = tuple[int, ...]

# In an array of answers: no token, and a step whose logits were not finite.
_NOTHING, _FAILED = -1, -2
_CPU_CACHE_BYTES = 2**31


@dataclass(frozen=True)
class Stopping:
    tokenizer: Tokenizer
    texts: tuple[str, ...]  # with the spellings of the end tokens
    most_tokens: int

    def has_ended(self, answer: list[int]) -> bool:
        reach = 2 + max((len(text.encode()) for text in self.texts), default=0)
        tail = self.tokenizer.decode(answer[-reach:], skip_special_tokens=False)
        return any(text in tail for text in self.texts)

    def read(self, answer: np.ndarray) -> tuple[str, bool]:
        """Its text up to where it stops, and whether the model gave NaN or infinity."""
        answer = answer[: self.most_tokens]
        text = self.tokenizer.decode(answer[answer >= 0].tolist(), skip_special_tokens=True)
        for stop in self.texts:
            text = text.partition(stop)[0]
        return text, _FAILED in answer

    def loops_and_tokens(self, answer: np.ndarray) -> tuple[int, int]:
        """Of an answer at an exit."""
        return answer[self.most_tokens], (answer[: self.most_tokens] != _NOTHING).sum()


def answer(scorer: Scorer, prompts: Sequence[Prompt], stopping: Stopping, depths: Sequence[Depth]) -> ByDepth:
    """[prompts, most tokens] at each depth; at an exit, with one more column for the loops that they took.

    The prompts come longest first.
    """
    exits: list[Depth] = [depth for depth in depths if isinstance(depth, Exit)]
    counts = [depth for depth in depths if depth not in exits]
    # A loop's keys and values do not depend on how many loops follow, unless the model is told so.
    passes = [[count] for count in counts] if scorer.model.is_time_conditioned else [counts]
    parts: dict[Depth, list[np.ndarray]] = {depth: [] for depth in depths}
    for together in filter(None, [*passes, exits]):
        size = _batch_size(scorer, together, len(prompts[0]) + stopping.most_tokens)
        for start in range(0, len(prompts), size):
            with torch.inference_mode(), autocast(scorer.precision, scorer.device):
                batch = _Batch(scorer, prompts[start : start + size], stopping, together)
                for depth in together:
                    parts[depth].append(batch.decode(depth))
            del batch  # before the next one's cache is made
    return {depth: np.concatenate(arrays) for depth, arrays in parts.items()}


def _batch_size(scorer: Scorer, depths: Sequence[Depth], length: int) -> int:
    """As many rows as leave the cache a third of a GPU."""
    config, layout, device = scorer.model.config, scorer.model.layout, scorer.device
    counts = [depth for depth in depths if isinstance(depth, int)] or range(1, layout.loops + 1)
    blocks = layout.executed_depth(max(counts)) + (len(counts) - 1) * layout.coda
    width = 2 if resolve_precision(scorer.precision, device) == "bf16" else 4
    room = torch.cuda.get_device_properties(device).total_memory // 3 if device.type == "cuda" else _CPU_CACHE_BYTES
    positions = room // (2 * blocks * config.num_key_value_heads * config.head_dim * width)
    return max(min(positions, scorer.chosen_batch_tokens or positions) // length, 1)


class _Cache:
    """Keys and values by site. So the core's serve every loop count that reaches them, and each has its own coda's."""

    def __init__(self, rows: int, columns: int) -> None:
        self._shape = rows, columns
        self.slots: dict[Site, Tensor] = {}  # [keys or values, rows, heads, columns, head_dim]
        self.rows, self.start = slice(None), 0  # where the next pass writes

    def update(self, site: Site, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        (rows, columns), (count, heads, length, width) = self._shape, keys.shape
        if site not in self.slots:
            # Zeros, because a masked NaN in unwritten memory would still spread.
            self.slots[site] = keys.new_zeros(2, rows, heads, columns, width)
        all_keys, all_values = self.slots[site][:, self.rows, :, : self.start + length]
        all_keys[:, :, self.start :], all_values[:, :, self.start :] = keys, values  # one row may fill them all
        return all_keys[:count], all_values[:count]


class _Batch:
    """Prompts in the cache, ready to be continued at each of several loop counts.

    A row's columns hold its prompt but for the last token, then padding, then from `_width` on that token and the
    answer. Each loop count overwrites the answers of the one before.
    """

    def __init__(self, scorer: Scorer, prompts: Sequence[Prompt], stopping: Stopping, depths: Sequence[Depth]) -> None:
        self._model, self._device, self._stopping = scorer.model, scorer.device, stopping
        self._width = len(prompts[0]) - 1
        self._cache = _Cache(len(prompts), self._width + stopping.most_tokens)
        self._order = list(range(len(prompts)))  # the prompt in each row
        self._ends = torch.tensor([(prompt[-1], len(prompt) - 1) for prompt in prompts], device=self._device)
        columns = torch.arange(self._width + stopping.most_tokens, device=self._device)
        self._visible = (columns < self._ends[:, 1:]) | (columns >= self._width)

        heads = [prompt[:-1] for prompt in prompts]
        shared = len(commonprefix(heads))  # noqa: RUF071
        if shared < self._width / 8:
            shared = 0  # too little to be worth a slower kernel for the rest
        self._prefill([heads[0][:shared]], slice(None), 0, depths)
        size = max(scorer.batch_tokens // max(self._width - shared, 1), 1)
        for start in range(0, len(heads), size):
            rows = slice(start, start + size)
            self._prefill([head[shared:] for head in heads[rows]], rows, shared, depths)

    def _prefill(self, tokens: Sequence[Prompt], rows: slice, start: int, depths: Sequence[Depth]) -> None:
        if length := len(tokens[0]):
            self._cache.rows, self._cache.start = rows, start
            input_ids = torch.tensor([row + (0,) * (length - len(row)) for row in tokens], device=self._device)
            positions = torch.arange(start, start + length, device=self._device)[None]
            for _ in read_outs(self._model, input_ids, depths, Context(positions=positions, cache=self._cache)):
                pass  # only the keys and values are wanted

    def decode(self, depth: Depth) -> np.ndarray:
        answers: list[list[int]] = [[] for _ in self._order]
        active, (tokens, positions) = len(self._order), self._ends.T.clone()
        loops = np.zeros(active, int)
        for step in range(self._stopping.most_tokens):
            chosen = self._next_tokens(tokens[:active], positions[:active] + step, step, depth)
            tokens[:active] = chosen[0]
            new_tokens, *taken = chosen.tolist()
            if taken:
                loops[self._order[:active]] += taken[0]
            growing = [answers[prompt] for prompt in self._order[:active]]
            for so_far, token in zip(growing, new_tokens, strict=True):
                so_far.append(token)
            ended = [so_far[-1] == _FAILED or self._stopping.has_ended(so_far) for so_far in growing]
            if not (active := ended.count(False)):
                break
            # Finished rows trade places with unfinished ones, and keep their prompts for the next loop count.
            leaving = [row for row in range(active) if ended[row]]
            entering = [row for row in range(active, len(ended)) if not ended[row]]
            if leaving:
                self._swap(leaving, entering, tokens, positions)
        padded = np.array([each + [_NOTHING] * (self._stopping.most_tokens - len(each)) for each in answers], np.int32)
        return np.c_[padded, loops] if isinstance(depth, Exit) else padded

    def _next_tokens(self, tokens: Tensor, positions: Tensor, step: int, depth: Depth) -> Tensor:
        """A row of tokens and, at an exit, a row of their loops."""
        self._cache.rows, self._cache.start = slice(len(tokens)), self._width + step
        mask = self._visible[: len(tokens), None, None, : self._width + step + 1]
        (found,) = read_outs(self._model, tokens[:, None], [depth], Context(positions[:, None], mask, self._cache))
        best, choices = self._model.lm_head(found.hidden[:, 0]).max(-1)
        choices = choices.where(best.isfinite(), _FAILED)[None]
        return choices if found.loops is None else torch.cat((choices, found.loops.T))

    def _swap(self, some: list[int], others: list[int], *more: Tensor) -> None:
        for one, other in zip(some, others, strict=True):
            self._order[one], self._order[other] = self._order[other], self._order[one]
        targets, sources = torch.tensor([some + others, others + some], device=self._device)
        for rows in (self._ends, self._visible, *more, *(slot.transpose(0, 1) for slot in self._cache.slots.values())):
            rows[targets] = rows[sources]
