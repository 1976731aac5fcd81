"""One forward and backward pass as training makes it."""

import torch

from data_prep import IGNORE
from pipeline.inference.batches import MicroBatch
from pipeline.runtime.devices import autocast
from pipeline.train import fused
from pipeline.train.draws import Paths
from pipeline.train.objectives import OBJECTIVES, measure
from pipeline.train.settings import TrainSettings
from tests.tiny import random_ids


def training_pass(model, precision="fp32", compiled=False, masked=False, length=12):
    """The loss and each parameter's gradient, on the CPU."""
    device, variant = model.norm.weight.device, model.variant
    train = TrainSettings(compile=compiled, objective="exit_gate" if model.config.variant == "ouro" else "final")
    ids = random_ids(2, length).to(device)
    documents = (ids % 5 == 0).cumsum(1) if masked else None
    batch = MicroBatch(ids, ids.roll(-1, 1), documents, torch.arange(2, device=device))
    if compiled:
        fused.compile_the_rest(model)
    model.train().zero_grad()
    with autocast(precision, device):
        objective = OBJECTIVES[train.objective](train, model.config)
        paths = Paths(4, (1, 3) if variant.trains_short_path else ())
        losses = measure(model, objective, batch, paths, (batch.labels != IGNORE).sum())
    loss = losses.get("objective", losses["loss"])
    loss.backward()
    return loss.item(), {name: each.grad.cpu() for name, each in model.named_parameters()}


def relative_error(found, expected):
    a, b = (torch.cat([each[name].flatten() for name in expected]) for each in (found, expected))
    return ((a - b).norm() / b.norm()).item()
