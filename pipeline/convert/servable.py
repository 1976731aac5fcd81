"""Whether an engine such as vLLM would compute what a looped export does, found by running it as vLLM does."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from pipeline.inference.probe import fixed_numbers
from pipeline.model.block import Window, attend_with
from pipeline.model.registry import blame_plugin

_NAME = "looped_as_served"
_TOLERANCE = 1e-3  # of the largest value
_SHUT = 1e-3
# The tokens of each of two requests in each pass: a prompt in chunks, beside a request that is decoding.
_PASSES = ((3, 5), (4, 1), (1, 1))


class _Engine:
    """An attention function that keeps each request's keys and values, for requests that lie in one row."""

    def __init__(self) -> None:
        self.lengths: tuple[int, ...] = ()
        self._kept: dict[tuple[int, int], list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def __call__(self, module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **keys: Any) -> tuple[Tensor, None]:
        config, tokens = module.config, sum(self.lengths)
        heads = (config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads)
        if [each.shape for each in (q, k, v)] != [(1, count, tokens, config.head_dim) for count in heads]:
            raise ValueError("its attention has other heads than its config names")
        outputs = []
        for request, (query, *new) in enumerate(zip(*(each.split(self.lengths, 2) for each in (q, k, v)), strict=True)):
            (kept := self._kept[module.layer_idx, request]).append((new[0], new[1]))
            k, v = (torch.cat(each, 2) for each in zip(*kept, strict=True))
            places, size = torch.arange(k.shape[2])[None, -query.shape[2] :], keys["sliding_window"]
            outputs.append(attend_with(query, k, v, None, size and Window(size, places, None)))
        return torch.cat(outputs, 2).transpose(1, 2), None


@torch.no_grad()
def why_unservable(backbone: Any) -> str | None:
    """`backbone` is the export's, as transformers loaded it, and is left changed. The reason can follow "as"."""
    if len({*(backbone.config.windows or ())} - {None}) > 1:
        return "its layers have windows of different sizes"
    for parameter in backbone.parameters():
        if parameter.numel() and parameter.abs().max() < _SHUT:  # tuning may open a gate that hides a fault now
            parameter += 0.1 * fixed_numbers(parameter.numel()).view_as(parameter) * parameter.shape[1:].numel() ** -0.5
    counts = sorted({backbone.config.loops, backbone.looped.layout.loops})
    return next(filter(None, (_differs(backbone, loops) for loops in counts)), None)


def _differs(backbone: Any, loops: int) -> str | None:
    from transformers import AttentionInterface

    totals = [sum(lengths) for lengths in zip(*_PASSES, strict=True)]
    ids = [(7919 * torch.arange(total) + total)[None] % backbone.config.vocab_size for total in totals]
    backbone.config.update({"loops": loops, "_attn_implementation": "sdpa"})
    expected = [backbone(each, use_cache=False).last_hidden_state[0] for each in ids]
    AttentionInterface.register(_NAME, engine := _Engine())
    backbone.config._attn_implementation = _NAME
    backbone.build_layers()
    chunks = [torch.arange(total).split(sizes) for total, sizes in zip(totals, zip(*_PASSES, strict=True), strict=True)]
    for engine.lengths, places in zip(_PASSES, zip(*chunks, strict=True), strict=True):
        row = torch.cat([each[:, own] for each, own in zip(ids, places, strict=True)], 1)
        try:
            found = backbone(row, position_ids=torch.cat(places)[None], use_cache=False).last_hidden_state[0]
        except Exception as error:  # whatever a plugin does with a kernel where it expects a mask
            return f"it fails with an engine's attention ({blame_plugin(error) or error})"
        wanted = torch.cat([each[own] for each, own in zip(expected, places, strict=True)])
        if not (found - wanted).abs().max() <= _TOLERANCE * wanted.abs().max():
            return "something other than its attention mixes positions, or depends on how many there are"
    return None
