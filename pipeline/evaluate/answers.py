"""Greedy answers at many loop counts. The prompts pass through the model once for all of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from pipeline.devices import autocast, resolve_precision
from pipeline.evaluate.scorer import Scorer
from pipeline.evaluate.work import ByLoops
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
        text = self.tokenizer.decode(answer[answer >= 0].tolist(), skip_special_tokens=True)
        for stop in self.texts:
            text = text.partition(stop)[0]
        return text, _FAILED in answer


def answer(scorer: Scorer, prompts: Sequence[Prompt], stopping: Stopping, loop_counts: Sequence[int]) -> ByLoops:
    """[prompts, most tokens] at each loop count. The prompts come longest first."""
    # A loop's keys and values do not depend on how many loops follow, unless the model is told so.
    passes = [[count] for count in loop_counts] if scorer.model.is_time_conditioned else [list(loop_counts)]
    parts: dict[int, list[np.ndarray]] = {count: [] for count in loop_counts}
    for counts in passes:
        size = _batch_size(scorer, counts, len(prompts[0]) + stopping.most_tokens)
        for start in range(0, len(prompts), size):
            with torch.inference_mode(), autocast(scorer.precision, scorer.device):
                batch = _Batch(scorer, prompts[start : start + size], stopping, counts)
                for count in counts:
                    parts[count].append(batch.decode(count))
            del batch  # before the next one's cache is made
    return {count: np.concatenate(arrays) for count, arrays in parts.items()}


def _batch_size(scorer: Scorer, loop_counts: Sequence[int], length: int) -> int:
    """As many rows as leave the cache a third of a GPU."""
    config, layout, device = scorer.model.config, scorer.model.layout, scorer.device
    blocks = layout.executed_depth(max(loop_counts)) + (len(loop_counts) - 1) * layout.coda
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

    def __init__(self, scorer: Scorer, prompts: Sequence[Prompt], stopping: Stopping, counts: Sequence[int]) -> None:
        self._model, self._device, self._stopping = scorer.model, scorer.device, stopping
        self._width = len(prompts[0]) - 1
        self._cache = _Cache(len(prompts), self._width + stopping.most_tokens)
        self._order = list(range(len(prompts)))  # the prompt in each row
        self._ends = torch.tensor([(prompt[-1], len(prompt) - 1) for prompt in prompts], device=self._device)
        columns = torch.arange(self._width + stopping.most_tokens, device=self._device)
        self._visible = (columns < self._ends[:, 1:]) | (columns >= self._width)

        heads = [prompt[:-1] for prompt in prompts]
        shared = len(commonprefix(heads))  # type: ignore[type-var]  # noqa: RUF071
        if shared < self._width / 8:
            shared = 0  # too little to be worth a slower kernel for the rest
        self._prefill([heads[0][:shared]], slice(None), 0, counts)
        size = max(scorer.batch_tokens // max(self._width - shared, 1), 1)
        for start in range(0, len(heads), size):
            rows = slice(start, start + size)
            self._prefill([head[shared:] for head in heads[rows]], rows, shared, counts)

    def _prefill(self, tokens: Sequence[Prompt], rows: slice, start: int, counts: Sequence[int]) -> None:
        if length := len(tokens[0]):
            self._cache.rows, self._cache.start = rows, start
            input_ids = torch.tensor([row + (0,) * (length - len(row)) for row in tokens], device=self._device)
            positions = torch.arange(start, start + length, device=self._device)[None]
            for state in self._model.sweep(input_ids, counts, Context(positions=positions, cache=self._cache)):
                self._model.read_out(state)  # for the coda's keys and values

    def decode(self, loops: int) -> np.ndarray:
        answers: list[list[int]] = [[] for _ in self._order]
        active, (tokens, positions) = len(self._order), self._ends.T.clone()
        for step in range(self._stopping.most_tokens):
            tokens[:active] = self._next_tokens(tokens[:active], positions[:active] + step, step, loops)
            growing = [answers[prompt] for prompt in self._order[:active]]
            for so_far, token in zip(growing, tokens[:active].tolist(), strict=True):
                so_far.append(token)
            ended = [so_far[-1] == _FAILED or self._stopping.has_ended(so_far) for so_far in growing]
            if not (active := ended.count(False)):
                break
            # Finished rows trade places with unfinished ones, and keep their prompts for the next loop count.
            leaving = [row for row in range(active) if ended[row]]
            entering = [row for row in range(active, len(ended)) if not ended[row]]
            if leaving:
                self._swap(leaving, entering, tokens, positions)
        return np.array([each + [_NOTHING] * (self._stopping.most_tokens - len(each)) for each in answers], np.int32)

    def _next_tokens(self, tokens: Tensor, positions: Tensor, step: int, loops: int) -> Tensor:
        self._cache.rows, self._cache.start = slice(len(tokens)), self._width + step
        mask = self._visible[: len(tokens), None, None, : self._width + step + 1]
        state = self._model.embed(tokens[:, None], loops, Context(positions[:, None], mask, self._cache))
        best, choices = self._model.lm_head(self._model.read_out(self._model.unroll(state))[:, 0]).max(-1)
        return choices.where(best.isfinite(), _FAILED)

    def _swap(self, some: list[int], others: list[int], *more: Tensor) -> None:
        for one, other in zip(some, others, strict=True):
            self._order[one], self._order[other] = self._order[other], self._order[one]
        targets, sources = torch.tensor([some + others, others + some], device=self._device)
        for rows in (self._ends, self._visible, *more, *(slot.transpose(0, 1) for slot in self._cache.slots.values())):
            rows[targets] = rows[sources]
