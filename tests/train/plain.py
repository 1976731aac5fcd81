"""The recipe in one plain process: whole batches, whole logits, stock AdamW and clipping, and Muon by its equations."""

import math

import torch
import torch.nn.functional as F
import webdataset

from pipeline import LoopedLM
from pipeline.model import Context
from pipeline.train.draws import draw_paths, noise_key, sequence_at


def read_split(data, split):
    urls = sorted(str(path) for path in (data / split).glob("*.tar"))
    samples = webdataset.WebDataset(urls, shardshuffle=False).decode()
    return torch.stack([torch.from_numpy(sample["npy"].astype("int64")) for sample in samples])


def orthogonalise(matrix):
    x = matrix / (matrix.norm() + 1e-7)
    x = x.T if matrix.shape[0] > matrix.shape[1] else x
    for _ in range(5):
        a = x @ x.T
        x = 3.4445 * x + (-4.775 * a + 2.0315 * a @ a) @ x
    return x.T if matrix.shape[0] > matrix.shape[1] else x


def is_hidden_matrix(name, parameter):
    return parameter.ndim == 2 and not name.startswith(("embed_tokens", "lm_head", "time.embed_"))


def plain_loss(model, ids, keys, paths, backprop_loops):
    def run(path):
        state = model.embed(ids, path, Context(noise_keys=keys))
        for loop in range(len(path)):
            with torch.set_grad_enabled(backprop_loops is None or len(path) - loop <= backprop_loops):
                state = model.step(state)
        z = model.read_out(state)
        return z, F.cross_entropy(model.lm_head(z)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())

    z, loss = run([1] * paths.loops)
    if not paths.shortcut:
        return loss, loss
    z_short, short_loss = run(paths.shortcut)
    return loss + 0.1 * short_loss + 0.1 * ((z.detach() - z_short) ** 2).mean(), loss


def train_plainly(config, data, rates, skip=()):
    """The final model, and each step's loss and gradient norm."""
    train, clip = config.train, config.optim.clip
    sequences = read_split(data, "train")
    torch.manual_seed(train.seed)
    model = LoopedLM(config.model)
    matrices = [p for name, p in model.named_parameters() if config.optim.name == "muon" and is_hidden_matrix(name, p)]
    others = [p for p in model.parameters() if p not in set(matrices)]
    adamw = torch.optim.AdamW(others, betas=(0.9, 0.95), eps=1e-8, weight_decay=0.1)
    momenta = [torch.zeros_like(matrix) for matrix in matrices]
    losses, norms = [], []
    for step, lr in enumerate(rates, 1):
        if step in skip:
            continue
        positions = range((step - 1) * train.global_batch, step * train.global_batch)
        ids = sequences[[sequence_at(position, len(sequences), train.seed) for position in positions]]
        keys = torch.tensor([noise_key(position, train.seed) for position in positions])
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        total, loss = plain_loss(model, ids, keys, draw_paths(config, step), train.backprop_loops)
        total.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), clip or math.inf).item())
        adamw.param_groups[0]["lr"] = lr
        adamw.step()
        with torch.no_grad():
            for matrix, momentum in zip(matrices, momenta, strict=True):
                momentum.copy_(0.95 * momentum + matrix.grad)
                update = orthogonalise(matrix.grad + 0.95 * momentum)
                matrix -= lr * 0.1 * matrix + lr * 0.2 * math.sqrt(max(matrix.shape)) * update
    return model, losses, norms
