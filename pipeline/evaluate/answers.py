"""Greedy answers at many loop counts. The prompts pass through the model once for all of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from tokenizers import Tokenizer

from pipeline.evaluate.scorer import Scorer
from pipeline.evaluate.work import ByDepth
from pipeline.generate.decoder import Decoder, bring_forward, steps_between_reads
from pipeline.inference.depths import Depth, Exit, Stepwise, counts_loops, in_passes
from pipeline.runtime.devices import autocast

Prompt = tuple[int, ...]

# In an array of answers: no token, and a step whose logits were not finite.
_NOTHING, _FAILED = -1, -2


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
        """An answer's text up to its stop, and whether the model gave NaN or infinity."""
        answer = answer[: self.most_tokens]
        text = self.tokenizer.decode(answer[answer >= 0].tolist(), skip_special_tokens=True)
        for stop in self.texts:
            text = text.partition(stop)[0]
        return text, _FAILED in answer

    def loops_and_tokens(self, answer: np.ndarray) -> tuple[int, int]:
        """The loops taken and the tokens generated, for an answer at an exit."""
        return answer[self.most_tokens], (answer[: self.most_tokens] != _NOTHING).sum()


def answer(scorer: Scorer, prompts: Sequence[Prompt], stopping: Stopping, depths: Sequence[Depth]) -> ByDepth:
    """The answers, [prompts, most tokens], at each depth. An exit adds a column for the loops that each took.

    The prompts come longest first.
    """
    exits: list[Depth] = [depth for depth in depths if isinstance(depth, Exit)]
    counts: list[Depth] = [depth for depth in depths if isinstance(depth, int)]
    # A loop's keys and values do not depend on how many loops follow, unless the model is time-conditioned.
    passes = [[count] for count in counts] if scorer.model.is_time_conditioned else [counts]
    parts: dict[Depth, list[np.ndarray]] = {depth: [] for depth in depths}
    for together in filter(
        None, [*passes, exits, *in_passes([depth for depth in depths if isinstance(depth, Stepwise)])]
    ):
        size = scorer.rows_in_cache(together, len(prompts[0]) + stopping.most_tokens)
        for start in range(0, len(prompts), size):
            for depth, answers in _answer_batch(scorer, prompts[start : start + size], stopping, together).items():
                parts[depth].append(answers)
    return {depth: np.concatenate(arrays) for depth, arrays in parts.items()}


@torch.inference_mode()
def _answer_batch(scorer: Scorer, prompts: Sequence[Prompt], stopping: Stopping, depths: Sequence[Depth]) -> ByDepth:
    first = Decoder.new(scorer.model, depths[0], len(prompts), len(prompts[0]) - 1 + stopping.most_tokens)
    decoders, order = [Decoder(scorer.model, depth, first.cache) for depth in depths], list(range(len(prompts)))
    with autocast(scorer.precision, scorer.device):
        if isinstance(first.depth, Stepwise):
            first.store_stepwise([prompt[:-1] for prompt in prompts])
        else:
            first.store([prompt[:-1] for prompt in prompts], depths, scorer.batch_tokens)
        return {decoder.depth: _decode(decoder, prompts, order, stopping) for decoder in decoders}


def _decode(decoder: Decoder, prompts: Sequence[Prompt], order: list[int], stopping: Stopping) -> np.ndarray:
    """The cache holds each prompt but for its last token, in `order`. An answer overwrites the last depth's."""
    answers: list[list[int]] = [[] for _ in prompts]
    loops, active = np.zeros(len(prompts), int), order[:]
    for step in range(0, stopping.most_tokens, at_once := steps_between_reads(decoder.device)):
        last = [(answers[each] or prompts[each])[-1] for each in active]
        tokens, steps = torch.tensor(last).to(decoder.device, non_blocking=True), []
        for ahead in range(step, min(step + at_once, stopping.most_tokens)):
            logits, taken = decoder.step(tokens, [len(prompts[each]) - 1 + ahead for each in active])
            best, tokens = logits.max(-1)
            taken = torch.zeros_like(tokens) if taken is None else taken
            steps.append(torch.stack((tokens.where(best.isfinite(), _FAILED), taken), 1))
        unfinished = []
        for row, pairs in enumerate(torch.stack(steps, 1).tolist()):
            for token, taken_by_it in pairs:
                (so_far := answers[active[row]]).append(token)
                loops[active[row]] += taken_by_it
                if token == _FAILED or stopping.has_ended(so_far):
                    break
            else:
                unfinished.append(row)
        bring_forward(unfinished, order, decoder.cache)
        if not (active := order[: len(unfinished)]):
            break
    padded = np.array([each + [_NOTHING] * (stopping.most_tokens - len(each)) for each in answers], np.int32)
    return np.c_[padded, loops] if counts_loops(decoder.depth) else padded
