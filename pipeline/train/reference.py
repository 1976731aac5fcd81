"""The recipe in one plain process: whole batches, whole logits, stock AdamW and clipping, and Muon by its equations.

It shares only the model and the random draws with real training, so `looped doctor` and the tests can hold the two
against each other.
"""

import math
from collections.abc import Container, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
import webdataset
from torch import Tensor

from pipeline.model import Context, LoopedLM
from pipeline.train.config import RunConfig, TrainSettings
from pipeline.train.draws import Paths, draw_paths, noise_key, sequence_at

_NOT_HIDDEN = ("embed_tokens", "lm_head", "time.embed_")


class Reference(NamedTuple):
    model: LoopedLM
    losses: list[float]
    grad_norms: list[float]


def read_split(data: Path, split: str) -> Tensor:
    """A whole split, through stock webdataset."""
    shards = [{"url": str(path), "stream": path.open("rb")} for path in sorted((data / split).glob("*.tar"))]
    samples = webdataset.tariterators.group_by_keys(webdataset.tariterators.tar_file_expander(shards))
    decode = webdataset.autodecode.npy_loads
    return torch.stack([torch.from_numpy(decode(sample["npy"]).astype("int64")) for sample in samples])


def train_plainly(config: RunConfig, rates: Sequence[float], skip: Container[int] = ()) -> Reference:
    """One step at each of `rates`, but for the steps in `skip`."""
    train, optim = config.train, config.optim
    sequences = read_split(Path(str(config.data.path)), "train")
    torch.manual_seed(train.seed)
    model = LoopedLM(config.model)
    hidden = [p for name, p in model.named_parameters() if p.ndim == 2 and not name.startswith(_NOT_HIDDEN)]
    momenta = {matrix: torch.zeros_like(matrix) for matrix in (hidden if optim.name == "muon" else [])}
    others = [parameter for parameter in model.parameters() if parameter not in momenta]
    adamw = torch.optim.AdamW(others, betas=(0.9, 0.95), eps=optim.eps, weight_decay=0.1)
    losses, norms = [], []
    for step, lr in enumerate(rates, 1):
        if step in skip:
            continue
        positions = range((step - 1) * train.global_batch, step * train.global_batch)
        ids = sequences[[sequence_at(position, len(sequences), train.seed) for position in positions]]
        keys = torch.tensor([noise_key(position, train.seed) for position in positions])
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        total, loss = _loss(model, ids, keys, draw_paths(config, step), train)
        total.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), optim.clip or math.inf).item())
        adamw.param_groups[0]["lr"] = lr
        adamw.step()
        with torch.no_grad():
            for matrix, momentum in momenta.items():
                assert matrix.grad is not None
                momentum.copy_(0.95 * momentum + matrix.grad)
                update = _orthogonalise(matrix.grad + 0.95 * momentum)
                matrix.sub_(lr * 0.1 * matrix + lr * 0.2 * math.sqrt(max(matrix.shape)) * update)
    return Reference(model, losses, norms)


def _loss(model: LoopedLM, ids: Tensor, keys: Tensor, paths: Paths, train: TrainSettings) -> tuple[Tensor, Tensor]:
    def run(path: Sequence[int]) -> tuple[Tensor, Tensor]:
        state = model.embed(ids, path, Context(noise_keys=keys))
        for loop in range(len(path)):
            with torch.set_grad_enabled(len(path) - loop <= (train.backprop_loops or len(path))):
                state = model.step(state)
        z = model.read_out(state)
        return z, F.cross_entropy(model.lm_head(z)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())

    z, loss = run([1] * paths.loops)
    if not paths.shortcut:
        return loss, loss
    z_short, short_loss = run(paths.shortcut)
    return loss + 0.1 * short_loss + 0.1 * ((z.detach() - z_short) ** 2).mean(), loss


def _orthogonalise(matrix: Tensor) -> Tensor:
    x = matrix / (matrix.norm() + 1e-7)
    x = x.T if matrix.shape[0] > matrix.shape[1] else x
    for _ in range(5):
        a = x @ x.T
        x = 3.4445 * x + (-4.775 * a + 2.0315 * a @ a) @ x
    return x.T if matrix.shape[0] > matrix.shape[1] else x
