"""What Looped's head and held-out loss compute on fixed inputs. Results record it, so that an edit to either shows.

A model's own probe covers its blocks and schemes. This probe needs no weights and runs no plugin.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_prep import IGNORE
from pipeline.inference.batches import MicroBatch
from pipeline.inference.heldout import HeldOut, HeldOutSource, sequence_losses
from pipeline.model import LoopedLM, ModelConfig
from pipeline.model.cost import skeleton

_WIDTHS = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 2, "vocab_size": 11, "tie_word_embeddings": False}


def fixed_numbers(*shape: int) -> Tensor:
    """Irregular numbers between -1 and 1, the same on every machine."""
    return torch.arange(1, torch.Size(shape).numel() + 1, dtype=torch.float64, device="cpu").square().sin().view(shape)


def fixed_model(**settings: Any) -> LoopedLM:
    """A tiny model in fp64. Its attention adds nothing, so no fp32 angle, and no site's setting, can change a digit."""
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    model = skeleton(ModelConfig(family="qwen", layout="1x2", **_WIDTHS, **heads, **settings))  # type: ignore[arg-type]
    scales = {"o_proj": 0, "lm_head": 4}  # logits as large as a trained model's, so that a cap on them shows
    weights = {
        name: scales.get(name.split(".")[-2], 1) * fixed_numbers(*each.shape) for name, each in model.named_parameters()
    }
    model.load_state_dict(weights, assign=True)
    return model


def fixed_batch() -> MicroBatch:
    batch = MicroBatch.of_text(torch.tensor([[3, 1, 4, 10, 5], [9, 2, 6, 0, 7]], device="cpu"))
    batch.labels[0, 0] = IGNORE
    return batch


def in_brief(values: Iterable[Tensor | float]) -> str:
    return " ".join(f"{float(value):.5g}" for value in values)


@torch.no_grad()
def probe_scoring() -> str:
    ((_, losses),) = sequence_losses(fixed_model().eval(), fixed_batch(), [2])
    no_reader: Any = None
    mixture = HeldOut([HeldOutSource("a", 3, no_reader, 2), HeldOutSource("b", 1, no_reader, 1)], mask_documents=False)
    mixture.counts, by_sequence = np.array([[3, 4, 2], [5, 4, 3]]), fixed_numbers(3).numpy()
    means = [mixture.loss(by_sequence), *mixture.source_losses(by_sequence), mixture.token_weights @ by_sequence]
    return in_brief([*losses, *means])
