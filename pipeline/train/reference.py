"""Training in one plain process: whole batches, whole logits, stock AdamW and clipping, and Muon by its equations.

This shares only the model and the random draws with real training, so `looped doctor` and the tests can compare the
two.
"""

import math
from collections.abc import Container, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
import webdataset
from torch import Tensor

from pipeline.model import Context, LoopedLM, load_model
from pipeline.train.batches import Stream
from pipeline.train.config import RunConfig
from pipeline.train.draws import Paths, noise_key
from pipeline.train.settings import Group, TrainSettings

_NOT_HIDDEN = ("embed_tokens", "lm_head", "time.embed_", "variant.exit_gate", "initial.B", "lanes.")
_UNDECAYED = ("initial.A_log", "initial.dt_bias", "initial.B", "lanes.loops.")
_TRUNK = ("prelude.", "core.", "coda.", "lm_head.")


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
    train, optim, stream = config.train, config.optim, Stream.open(config.data)
    sources = [read_split(source.folder, "train") for source in stream.sources]
    torch.manual_seed(train.seed)
    model = LoopedLM(config.model)
    if train.init_from:
        model.load_state_dict(load_model(train.init_from).state_dict(), strict=False)
    teacher = load_model(train.teacher) if train.teacher else None
    patterns = train.trainable or ["*"]
    trained = {name: each for name, each in model.named_parameters() if any(fnmatchcase(name, p) for p in patterns)}
    momenta, groups = {}, []
    for name, parameter in trained.items():
        group = next((each for each in optim.groups if fnmatchcase(name, each.match)), Group(match="*"))
        is_scale = config.model.variant == "dory" and parameter.ndim == 1 and name.startswith(_TRUNK)
        decay = optim.weight_decay * (not name.startswith(_UNDECAYED) and not is_scale)
        decay = decay if group.weight_decay is None else group.weight_decay
        is_hidden = (parameter.ndim == 2 and not name.startswith(_NOT_HIDDEN)) or name.endswith("_proj")  # or experts'
        if (group.optimizer or (optim.name if is_hidden else "adamw")) == "muon":
            momenta[parameter] = torch.zeros_like(parameter), group.lr_scale, decay
        else:
            groups.append({"params": [parameter], "weight_decay": decay, "lr_scale": group.lr_scale})
    adamw = torch.optim.AdamW(
        groups or [{"params": [], "lr_scale": 1}], betas=(optim.beta1, optim.beta2), eps=optim.eps
    )
    losses, norms, steps = [], [], range(1, len(rates) + 1)
    for step, lr, paths in zip(steps, rates, config.paths(steps, train.steps or len(rates)), strict=True):
        if step in skip:
            continue
        positions = range((step - 1) * train.global_batch, step * train.global_batch)
        places = [stream.locate(position, train.seed) for position in positions]
        rows = torch.stack([_rows(sources[n][index], stream.sources[n].manifest.eos_id, config) for n, index in places])
        keys = torch.tensor([noise_key(position, train.seed) for position in positions])
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        total, loss = _loss(model, rows, keys, paths, train, teacher)
        if "experts" in config.model.extensions:
            samples = [sources[n][index] for n, index in places]
            balance = [_balance(model, *each, paths, train) for each in zip(samples, rows, keys, strict=True)]
            total = total + config.model.extensions["experts"]["balance_weight"] * torch.stack(balance).mean()
        total.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(trained.values(), optim.clip or math.inf).item())
        for each in adamw.param_groups:
            each["lr"] = lr * each["lr_scale"]
        adamw.step()
        with torch.no_grad():
            for matrix, (momentum, scale, decay) in momenta.items():
                assert matrix.grad is not None
                momentum.copy_(optim.momentum * momentum + matrix.grad)
                shape = matrix.shape[-2:]
                each_matrix = (matrix.grad + optim.momentum * momentum).view(-1, *shape)
                update = torch.stack(list(map(_orthogonalise, each_matrix))).view_as(matrix)
                matrix.sub_(lr * scale * (decay * matrix + 0.2 * math.sqrt(max(shape)) * update))
    return Reference(model, losses, norms)


def _rows(sample: Tensor, separator: int, config: RunConfig) -> Tensor:
    """Inputs, labels, and the documents that attention stays within."""
    if sample.ndim == 2:
        inputs, labels, documents = sample
    else:
        inputs, labels, ends = sample, F.pad(sample[1:], (0, 1), value=-100), sample == separator
        documents = ends.cumsum(0) - ends.long()
        labels = labels.masked_fill(ends, -100) if config.data.mask_documents else labels
    return torch.stack((inputs, labels, documents * config.data.mask_documents))


def _loss(
    model: LoopedLM, rows: Tensor, keys: Tensor, paths: Paths, train: TrainSettings, teacher: LoopedLM | None
) -> tuple[Tensor, Tensor]:
    inputs, labels, documents = rows.unbind(1)

    def read_outs(ids: Tensor, keys: Tensor, path: Sequence[int]) -> Tensor:
        state, found = model.embed(ids, path, Context(noise_keys=keys)), []
        for loop in range(len(path)):
            with torch.set_grad_enabled(len(path) - loop <= (train.backprop_loops or len(path))):
                state = model.step(state)
            found.append(model.read_out(state))
        return torch.stack(found)

    def run(path: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Each loop's read-outs, and its loss on each target."""
        if documents.any():  # each document by itself
            pieces = [
                (ids[None, row == n], key[None])
                for ids, row, key in zip(inputs, documents, keys, strict=True)
                for n in row.unique()
            ]
            z = torch.cat([read_outs(*piece, path) for piece in pieces], 2).view(len(path), *inputs.shape, -1)
        else:
            z = read_outs(inputs, keys, path)
        return z, torch.stack(
            [F.cross_entropy(model.lm_head(each[labels >= 0]), labels[labels >= 0], reduction="none") for each in z]
        )

    z, losses = run([1] * paths.loops)
    total = loss = losses[-1].mean()
    if paths.shortcut:
        z_short, short = run(paths.shortcut)
        total = (
            loss
            + train.shortcut_weight * short[-1].mean()
            + train.consistency_weight * ((z[-1].detach() - z_short[-1]) ** 2).mean()
        )
    elif teacher is not None:
        pieces = [ids[None, row == n] for ids, row in zip(inputs, documents, strict=True) for n in row.unique()]
        theirs = torch.cat([teacher(ids, train.teacher_loops).logits[0].detach() for ids in pieces])
        heat, share = train.distill_temperature, train.distill_weight
        ours, theirs = model.lm_head(z[-1][labels >= 0]) / heat, theirs[labels.flatten() >= 0] / heat
        divergence = F.kl_div(ours.log_softmax(-1), theirs.softmax(-1), reduction="batchmean")
        total = share * heat**2 * divergence + (1 - share) * loss
    elif train.objective == "every_loop":
        weights = train.loop_weights
        if isinstance(weights, str):
            weights = [1.0 if weights == "uniform" else loop + 1.0 for loop in range(len(z))]
        total = torch.tensor(weights) @ losses.mean(1) / sum(weights)
    elif train.objective == "exit_gate":
        gate = model.variant.get_submodule("exit_gate")
        leaves = torch.sigmoid(gate(z[:, labels >= 0]))[..., 0]
        p = torch.stack([(1 - leaves[:t]).prod(0) * (leaves[t] if t < len(z) - 1 else 1) for t in range(len(z))])
        total = ((p * losses).sum(0) + train.entropy_weight * (p * p.log()).sum(0)).mean()
    return total, loss


def _balance(model: LoopedLM, sample: Tensor, row: Tensor, key: Tensor, paths: Paths, train: TrainSettings) -> Tensor:
    """One sequence's balance loss, from the logits of every router that its objective runs, without the padding."""
    length = len(sample[0]) if sample.ndim == 2 else len(sample)
    if sample.ndim == 2 and (sample[1][sample[2] == sample[2, -1]] < 0).all():
        length = int((sample[2] != sample[2, -1]).sum())
    logits: list[Tensor] = []
    routers = [module for name, module in model.named_modules() if name.endswith("mlp.gate")]
    hooks = [each.register_forward_hook(lambda *call: logits.append(call[2][0])) for each in routers]
    for path in filter(None, ([1] * paths.loops, paths.shortcut)):
        for document in row[2, :length].unique():
            state = model.embed(row[:1, :length][:, row[2, :length] == document], path, Context(noise_keys=key[None]))
            for left in range(len(path), 0, -1):
                with torch.set_grad_enabled(left <= (train.backprop_loops or left)):
                    state = model.step(state)
                if left == 1 or train.objective != "final":
                    model.read_out(state)
    for hook in hooks:
        hook.remove()
    p = torch.cat(logits).softmax(-1)
    picks = F.one_hot(p.topk(model.config.extensions["experts"]["active"]).indices, p.shape[1]).sum(1)
    return p.shape[1] * (picks.float().mean(0) * p.mean(0)).sum()


def _orthogonalise(matrix: Tensor) -> Tensor:
    x = matrix / (matrix.norm() + 1e-7)
    x = x.T if matrix.shape[0] > matrix.shape[1] else x
    for _ in range(5):
        a = x @ x.T
        x = 3.4445 * x + (-4.775 * a + 2.0315 * a @ a) @ x
    return x.T if matrix.shape[0] > matrix.shape[1] else x
