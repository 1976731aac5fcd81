"""The definitions, written out in float64 with one whole pass for each skip. Only the blocks are the model's."""

import copy
import math

import torch
import torch.nn.functional as F

from pipeline.model.block import AttentionInputs, Modulation
from pipeline.model.rope import frequencies, rotation


@torch.no_grad()
def run(model, ids, loops, skip=None):
    """The states h₀ … h_r, every executed block's update, and the loss. Knows channel I and H, and LG."""
    rates = frequencies(model.config.head_dim, model.config.rope_theta, scaling := model.config.rope_scaling)
    inputs = AttentionInputs(*rotation(rates, scaling, torch.arange(ids.shape[1])[None]), None, None)
    updates, is_normed = [], model.config.loop_norm or model.config.variant == "ouro"

    def through(blocks, x):
        for block in blocks:
            y = x if len(updates) == skip else block(x, inputs, Modulation())
            updates.append(y - x)
            x = y
        return x

    states = [through(model.prelude, model.embed_tokens(ids))]
    for loop in range(loops):
        h = states[loop]
        x = h if model.initial is None else model.initial.a * h + model.initial.b * states[0]
        if model.history is not None:
            for lag in range(1, min(model.config.history_window, max(loop - 1, 0)) + 1):
                x = x + model.history.lags[lag - 1] * (states[loop - lag] - h)
        y = through(model.core, x)
        if model.time is not None:
            t, d, pi = loop / loops, 1 / loops, math.pi
            psi = [t, d, t * t, d * d, t * d, math.sin(pi * t), math.cos(pi * t) - 1, math.sin(2 * pi * t)]
            y = h + (1 + model.time.q @ torch.tensor(psi, dtype=torch.float64)) * (y - h)
        states.append(model.norm(y) if is_normed else y)
    logits = model.lm_head(states[-1] if is_normed and not model.coda else model.norm(through(model.coda, states[-1])))
    return states, updates, F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).item()


def geometry(model, ids, loops):
    model, horizon = copy.deepcopy(model).double(), model.layout.loops
    states, _, _ = run(model, ids, loops)
    at_horizon = run(model, ids, max(loops, horizon))[0][horizon]
    return [
        {
            "angular_distance": (F.cosine_similarity(states[t], states[t - 1], dim=-1).acos() / math.pi).mean().item(),
            "relative_update": ((states[t] - states[t - 1]).norm(dim=-1) / states[t - 1].norm(dim=-1)).mean().item(),
            "normalized_variance": (states[t].var(-1).mean() / at_horizon.var(-1).mean()).item(),
            "val_loss": run(model, ids, t)[2],
        }
        for t in range(1, loops + 1)
    ]


def interaction(model, ids, loops):
    """(C, raw response) by (source, target)."""
    model = copy.deepcopy(model).double()
    _, clean, _ = run(model, ids, loops)
    pairs = {}
    for source in range(len(clean)):
        _, skipped, _ = run(model, ids, loops, skip=source)
        for target in range(source + 1, len(clean)):
            response = (skipped[target] - clean[target]).norm(dim=-1).mean().item()
            pairs[source, target] = response / clean[target].norm(dim=-1).mean().item(), response
    return pairs
