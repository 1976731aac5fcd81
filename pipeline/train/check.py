"""`looped check`: a tiny copy of a config's model, put through what training, evaluation and generation rely on."""

import itertools
import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from data_prep import IGNORE
from pipeline.devices import autocast
from pipeline.generate.decoder import Cache
from pipeline.model import MAX_LOOPS, Context, LoopedLM, ModelConfig, load_model
from pipeline.model.looped_lm import outputs_of
from pipeline.model.registry import blame_plugin
from pipeline.train import fused
from pipeline.train.batches import MicroBatch
from pipeline.train.config import RunConfig
from pipeline.train.memory import heaviest_paths
from pipeline.train.objectives import measure
from pipeline.train.optimizers import assign_rules

_WIDTHS = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "vocab_size": 97,
}
_ROWS, _LENGTH, _STEPS = 3, 8, 20
_TOLERANCE = 2e-4  # of the largest value


class Finding(NamedTuple):
    name: str
    verdict: Literal["ok", "FAIL", "info"]
    detail: str


class Fault(Exception):
    pass


def run_checks(config: RunConfig) -> Iterator[Finding]:
    tiny = {f"model.{key}": value for key, value in _WIDTHS.items()}
    config = config.updated(tiny | {"train.compile": False})
    for name, check in _CHECKS.items():
        try:
            check(Trial(config))
        except Exception as error:  # whatever a plugin raises is a finding
            detail = str(error) if isinstance(error, Fault) else blame_plugin(error) or f"{error!r}".partition("\\n")[0]
            yield Finding(name, "FAIL", detail)
            if check is _runs:
                return
        else:
            yield Finding(name, "ok", str(check.__doc__))
    yield Finding("start", "info", _describe_start(config.model))


class Trial:
    """A fresh model, with every parameter moved off its start so that no adapter is a no-op, and a batch."""

    def __init__(self, config: RunConfig) -> None:
        torch.manual_seed(0)
        self.config, self.model = config, LoopedLM(config.model).eval()
        with torch.no_grad():
            for parameter in self.model.parameters():
                parameter.add_(torch.randn_like(parameter), alpha=0.03 if parameter.ndim == 2 else 0.1)
        self.ids = torch.randint(config.model.vocab_size, (_ROWS, _LENGTH))
        self.paths = heaviest_paths(config, _STEPS)

    @torch.no_grad()
    def logits(self, ids: Tensor, loops: int | None = None, context: Context | None = None) -> Tensor:
        model = self.model
        return model.lm_head(model.read_out(model.unroll(model.embed(ids, loops, context))))

    def gradients(self, ids: Tensor, parts: int = 1) -> dict[str, Tensor]:
        """Those of one step, on `parts` micro-batches with unequal numbers of targets."""
        self.model.train().zero_grad()
        labels, keys = ids.roll(-1, 1).clone(), torch.arange(len(ids))
        if not self.paths.shortcut:  # LoopFormer's consistency term is a mean over all positions
            labels[0, : ids.shape[1] // 2] = IGNORE
        targets = (labels != IGNORE).sum() / parts
        for inputs, wanted, noise_keys in zip(*(each.chunk(parts) for each in (ids, labels, keys)), strict=True):
            batch = MicroBatch(inputs, wanted, None, noise_keys)
            losses = measure(self.model, self.config.objective(), batch, self.paths, targets)
            (losses.get("objective", losses["loss"]) / parts).backward()
        self.model.eval()
        return {name: each.grad for name, each in self.model.named_parameters() if each.grad is not None}


def _expect_same(found: Tensor | dict[str, Tensor], expected: Tensor | dict[str, Tensor], fault: str) -> None:
    a, b = (torch.cat([*map(torch.flatten, x.values())]) if isinstance(x, dict) else x for x in (found, expected))
    if a.shape != b.shape or not (a - b).abs().max() <= _TOLERANCE * b.abs().max():
        raise Fault(fault)


def _runs(trial: Trial) -> None:
    """It runs, and takes a training step."""
    if not all(each.isfinite().all() for each in (trial.logits(trial.ids), *trial.gradients(trial.ids).values())):
        raise Fault("the logits or the gradients are not finite")


def _randomness(trial: Trial) -> None:
    """Two passes give the same result."""
    for run in (trial.logits, trial.gradients):
        _expect_same(
            run(trial.ids),
            run(trial.ids),
            "two passes differ, so it is random or keeps state; draw from the `noise` of Variant.first_state instead",
        )


def _causality(trial: Trial) -> None:
    """No position sees a later token, in training or after it."""
    model = trial.model

    @torch.no_grad()
    def outputs(ids: Tensor) -> Tensor:
        torch.manual_seed(0)  # randomness is another check's fault
        return outputs_of(model, model.unroll(model.embed(ids, None, Context(noise_keys=torch.arange(_ROWS)))))

    for is_training, start in itertools.product((False, True), (1, _LENGTH // 2, _LENGTH - 1)):
        model.train(is_training)
        other = trial.ids.clone()
        other[:, start:] = (other[:, start:] + 1) % trial.config.model.vocab_size
        # The same shapes give the same bits, so even a faint leak shows.
        if not (outputs(other) - outputs(trial.ids))[:, :start].abs().max() <= 1e-6:
            raise Fault("later tokens leak into earlier positions, so the loss would look better than it is")


def _batch(trial: Trial) -> None:
    """A row's result does not depend on its batch."""
    alone = torch.cat([trial.logits(row) for row in trial.ids.split(1)])
    _expect_same(alone, trial.logits(trial.ids), "a row's result depends on the other rows of its batch")
    _expect_same(
        trial.gradients(trial.ids, _ROWS),
        trial.gradients(trial.ids),
        "the gradient depends on how a batch is split; an objective takes its means with batch.mean",
    )


def _padding(trial: Trial) -> None:
    """Padding changes nothing."""
    padded = torch.cat((trial.ids[:, :3], trial.ids), 1)
    mask = (torch.arange(padded.shape[1]) >= 3).expand_as(padded)
    found = trial.logits(padded, context=Context.padded(mask, padded.shape[1]))[:, 3:]
    _expect_same(found, trial.logits(trial.ids), "padding changes the result; only attention may mix positions")


def _cache(trial: Trial) -> None:
    """Decoding with a cache equals one pass."""
    cache, pieces = Cache(_LENGTH), []
    for place in range(_LENGTH):
        cache.aim(slice(place, place + 1), place + 1)
        pieces.append(trial.logits(trial.ids[:, place, None], context=Context(torch.tensor([[place]]), cache=cache)))
    _expect_same(
        torch.cat(pieces, 1),
        trial.logits(trial.ids),
        "decoding with a cache differs from one pass; only attention may mix positions, once in each block",
    )


def _loop_counts(trial: Trial) -> None:
    """It runs at 1 to 3K loops, and a sweep equals single passes."""
    model, horizon = trial.model, trial.model.layout.loops
    counts = sorted({1, horizon, min(3 * horizon, MAX_LOOPS)})
    with torch.no_grad():
        swept = [model.lm_head(model.read_out(state)) for state in model.sweep(trial.ids, counts)]
    for count, logits in zip(counts, swept, strict=True):
        _expect_same(logits, trial.logits(trial.ids, count), f"at {count} loops, a sweep differs from a single pass")


def _recomputation(trial: Trial) -> None:
    """Recomputation gives the same gradients."""
    plain = trial.gradients(trial.ids)
    for trial.model.recompute in ("loop", "block"):
        fault = f"the gradients change under train.recompute={trial.model.recompute}; a pass must keep no state"
        _expect_same(trial.gradients(trial.ids), plain, fault)


def _gradients(trial: Trial) -> None:
    """Every parameter gets a gradient, on any data."""
    tokens = torch.arange(0, trial.config.model.vocab_size, 24)
    batches = [*trial.ids.split(1), *tokens[:, None, None].expand(-1, 1, 2)]
    found = [trial.gradients(ids) for ids in batches]
    names = [name for name, _ in trial.model.named_parameters()]
    if unused := [name for name in names if not any(name in each and each[name].any() for each in found)]:
        raise Fault(f"no gradient reaches {_some(unused)}")
    if moody := [name for name in names if not all(name in each for each in found)]:
        raise Fault(
            f"{_some(moody)} gets a gradient only on some data, and ZeRO mixes up gradients when ranks differ so; "
            "use torch.where in place of if"
        )


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


def _shapes(trial: Trial) -> None:
    """No parameter is 0-d."""
    if scalars := [name for name, each in trial.model.named_parameters() if each.ndim == 0]:
        raise Fault(f"{_some(scalars)} is 0-d, which DeepSpeed cannot clip; give it the shape (1,)")


def _saving(trial: Trial) -> None:
    """It saves and loads."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            trial.model.save(folder)
            saved, trial.model = trial.logits(trial.ids), load_model(folder, trust_code=True)
            loaded = trial.logits(trial.ids)
        except RuntimeError as error:
            raise Fault(
                f"{blame_plugin(error) or error}; only parameters are saved, so make others in forward"
            ) from None
    _expect_same(loaded, saved, "the loaded model computes something else; only parameters are saved")


def _precision(trial: Trial) -> None:
    """It trains in bf16, with an fp32 state."""
    with autocast("bf16", torch.device("cpu")):
        trial.gradients(trial.ids)
        if trial.model.train().unroll(trial.model.embed(trial.ids)).hidden.dtype != torch.float32:
            raise Fault("the state between loops is rounded to bf16")


def _compilation(trial: Trial) -> None:
    """What a GPU compiles is the same model, with no graph break."""
    if difference := fused.find_difference(trial.model.train()):
        raise Fault(difference)
    torch.compiler.reset()
    for module in fused.compiled_as_written(trial.model):
        module.compile(backend="eager", fullgraph=True, dynamic=False)
    try:
        trial.model.train()
        trial.logits(trial.ids, min(trial.model.layout.loops, 3))
    except torch._dynamo.exc.TorchDynamoException as error:
        frames = getattr(error, "real_stack", None)
        place = f"{frames[-1].filename}, line {frames[-1].lineno}: " if frames else ""
        raise Fault(f"{place}a graph break ({str(error).splitlines()[0]}), which slows a GPU") from None


def _updates(trial: Trial) -> None:
    """The rates are sound, and sharding cannot change an update."""
    config, schedule = trial.config, trial.config.schedule(_STEPS)
    if not all(0 <= schedule.lr(step) < math.inf for step in range(1, _STEPS + 1)):
        raise Fault(f"optim.schedule {config.optim.schedule} gives a rate that is negative or not finite")
    gradients = torch.randn(3, 16)
    for rule in set(assign_rules(trial.model, config.optim, config.codes).values()):

        def directions(columns: Tensor, kind: type = rule.optimizer) -> Tensor:
            optimizer = kind(config.optim, config.model)
            state = {name: torch.zeros(columns.shape[1]) for name in optimizer.moments}
            return torch.stack([optimizer.direction(row.clone(), state, n).clone() for n, row in enumerate(columns, 1)])

        sharded = torch.cat([directions(columns) for columns in gradients.chunk(2, 1)], 1)
        _expect_same(sharded, directions(gradients), f"{rule.name}'s direction is not elementwise, so shards change it")


_CHECKS: dict[str, Callable[[Trial], None]] = {
    "runs": _runs,
    "randomness": _randomness,
    "causality": _causality,
    "batch": _batch,
    "padding": _padding,
    "cache": _cache,
    "loop counts": _loop_counts,
    "recomputation": _recomputation,
    "gradients": _gradients,
    "shapes": _shapes,
    "save and load": _saving,
    "precision": _precision,
    "compilation": _compilation,
    "updates": _updates,
}


@torch.no_grad()
def _describe_start(config: ModelConfig) -> str:
    plain = {"variant": "standard", "initial": "none", "history": "none", "time": "none", "state_noise": 0.0}
    model = LoopedLM(config).eval()
    base = LoopedLM(replace(config, **plain, loop_norm=False, residual_scale=1.0)).eval()  # type: ignore[arg-type]
    ids, shapes = torch.randint(config.vocab_size, (_ROWS, _LENGTH)), {k: v.shape for k, v in base.state_dict().items()}
    base.load_state_dict({k: v for k, v in model.state_dict().items() if shapes.get(k) == v.shape}, strict=False)
    if (model(ids).logits - base(ids).logits).abs().max() <= 1e-5:
        return "It starts as BaseLoop, so any difference is learned."
    return "It does not start as BaseLoop, so its start is part of what you compare."
