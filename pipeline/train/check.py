"""`looped check`: a tiny copy of a config's model, put through what training, evaluation and generation rely on."""

import itertools
import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from data_prep import IGNORE
from looped_common.errors import some_of
from pipeline.generate.decoder import Cache
from pipeline.inference.batches import MicroBatch
from pipeline.model import MAX_LOOPS, Context, LoopedLM, ModelConfig, load_model
from pipeline.model.auxiliary import collect
from pipeline.model.hidden_state import ADVICE, find_hidden_state
from pipeline.model.probe import outputs_of
from pipeline.model.registry import blame_plugin, plugin_modules
from pipeline.runtime.devices import autocast
from pipeline.train import fused
from pipeline.train.config import RunConfig
from pipeline.train.memory import heaviest_paths
from pipeline.train.objectives import measure
from pipeline.train.optimizers import assign_rules
from pipeline.train.probe import (
    TINY_WIDTHS,
    describe_ignored_window,
    describe_untrained,
    perturbed_model,
    stand_in_teacher,
)

_ROWS, _LENGTH, _WINDOW, _STEPS = 3, 8, 3, 20
_TOLERANCE = 2e-4  # of the largest value


class Finding(NamedTuple):
    name: str
    verdict: Literal["ok", "FAIL", "info"]
    detail: str


class Fault(Exception):
    pass


def run_checks(config: RunConfig) -> Iterator[Finding]:
    window = {"model.sliding_window": _WINDOW} if config.model.sliding_window else {}
    config = config.updated(TINY_WIDTHS | window | {"train.compile": False})
    config.skeleton()  # refuses a pattern that matches nothing
    for name, check in _CHECKS.items():
        try:
            check(Specimen(config))
        except Exception as error:  # whatever a plugin raises is a finding
            detail = str(error) if isinstance(error, Fault) else blame_plugin(error) or f"{error!r}".partition("\\n")[0]
            yield Finding(name, "FAIL", detail)
            if check is _runs:
                return
        else:
            yield Finding(name, "ok", str(check.__doc__))
    yield Finding("start", "info", _describe_start(config.model))


class Specimen:
    """A fresh model and a batch, for one check."""

    def __init__(self, config: RunConfig) -> None:
        torch.manual_seed(0)
        self.config, self.model = config, perturbed_model(config.model).eval()
        self.ids = torch.randint(config.model.vocab_size, (_ROWS, _LENGTH))
        self.paths, self.teacher = heaviest_paths(config, _STEPS), stand_in_teacher(config, self.model)

    @torch.no_grad()
    def logits(self, ids: Tensor, loops: int | None = None, context: Context | None = None) -> Tensor:
        model = self.model
        return model.lm_head(model.read_out(model.unroll(model.embed(ids, loops, context))))

    def gradients(self, ids: Tensor, parts: int = 1) -> dict[str, Tensor]:
        """The gradients of one step, on `parts` micro-batches with unequal numbers of targets."""
        self.model.train().zero_grad()
        labels, keys = ids.roll(-1, 1).clone(), torch.arange(len(ids))
        if not self.paths.shortcut:  # LoopFormer's consistency term is a mean over all positions
            labels[0, : ids.shape[1] // 2] = IGNORE
        targets = (labels != IGNORE).sum() / parts
        for inputs, wanted, noise_keys in zip(*(each.chunk(parts) for each in (ids, labels, keys)), strict=True):
            batch = MicroBatch(inputs, wanted, None, noise_keys)
            losses = measure(self.model, self.config.objective(), batch, self.paths, targets, self.teacher)
            (losses.get("objective", losses["loss"]) / parts).backward()
        self.model.eval()
        return {name: each.grad for name, each in self.model.named_parameters() if each.grad is not None}


def _expect_same(found: Tensor | dict[str, Tensor], expected: Tensor | dict[str, Tensor], fault: str) -> None:
    a, b = (torch.cat([*map(torch.flatten, x.values())]) if isinstance(x, dict) else x for x in (found, expected))
    if a.shape != b.shape or not (a - b).abs().max() <= _TOLERANCE * b.abs().max():
        raise Fault(fault)


def _runs(specimen: Specimen) -> None:
    """It runs, and takes a training step."""
    if not all(
        each.isfinite().all() for each in (specimen.logits(specimen.ids), *specimen.gradients(specimen.ids).values())
    ):
        raise Fault("the logits or the gradients are not finite")


def _state(specimen: Specimen) -> None:
    """It keeps nothing between calls."""
    model, kept = specimen.model, []
    if problem := find_hidden_state(model.eval(), True) or find_hidden_state(model.train(), True):
        raise Fault(problem)
    holders: dict[str, Any] = {f"{name}.".lstrip("."): module for name, module in model.named_modules()}
    holders |= {f"{type(module).__name__}.": type(module) for module in model.modules()}
    holders |= {
        f"the global {Path(str(module.__file__)).stem}.": module for module in plugin_modules(specimen.config.codes)
    }
    for ids in (specimen.ids, (specimen.ids + 1) % model.config.vocab_size):
        specimen.gradients(ids)
        kept.append(
            {
                f"{prefix}{key}": _tensors_in(value)
                for prefix, own in holders.items()
                for key, value in vars(own).items()
            }
        )
    if changed := [name for name, after in kept[1].items() if kept[0].get(name, []) != after]:
        raise Fault(f"{some_of(changed)} holds a tensor of the last call, which another call may read; {ADVICE}")


def _tensors_in(value: object) -> list[bytes]:
    return [
        each.detach().double().numpy().tobytes()
        for each in tree_leaves(value)
        if isinstance(each, Tensor) and not each.is_meta
    ]


def _randomness(specimen: Specimen) -> None:
    """Two passes give the same result."""
    for run in (specimen.logits, specimen.gradients):
        _expect_same(
            run(specimen.ids),
            run(specimen.ids),
            "two passes differ, so it is random or keeps state; draw from the `noise` of Variant.first_state instead",
        )


def _causality(specimen: Specimen) -> None:
    """No position sees a later token, in training or after it."""
    model = specimen.model

    @torch.no_grad()
    def outputs(ids: Tensor) -> Tensor:
        torch.manual_seed(0)  # `_randomness` reports random models
        return outputs_of(model, model.unroll(model.embed(ids, None, Context(noise_keys=torch.arange(_ROWS)))))

    for is_training, start in itertools.product((False, True), (1, _LENGTH // 2, _LENGTH - 1)):
        model.train(is_training)
        other = specimen.ids.clone()
        other[:, start:] = (other[:, start:] + 1) % specimen.config.model.vocab_size
        # The same shapes give the same bits, so even a faint leak shows.
        if not (outputs(other) - outputs(specimen.ids))[:, :start].abs().max() <= 1e-6:
            raise Fault("later tokens leak into earlier positions, so the loss would look better than it is")
    if problem := describe_ignored_window(model.eval()):
        raise Fault(problem)


def _batch(specimen: Specimen) -> None:
    """A row's result does not depend on its batch."""
    alone = torch.cat([specimen.logits(row) for row in specimen.ids.split(1)])
    _expect_same(alone, specimen.logits(specimen.ids), "a row's result depends on the other rows of its batch")
    _expect_same(
        specimen.gradients(specimen.ids, _ROWS),
        specimen.gradients(specimen.ids),
        "the gradient depends on how a batch is split; an objective takes its means with batch.mean",
    )


def _padding(specimen: Specimen) -> None:
    """Padding changes nothing."""
    padded = torch.cat((specimen.ids[:, :3], specimen.ids), 1)
    mask = (torch.arange(padded.shape[1]) >= 3).expand_as(padded)
    found = specimen.logits(padded, context=Context.padded(mask, padded.shape[1]))[:, 3:]
    _expect_same(found, specimen.logits(specimen.ids), "padding changes the result; only attention may mix positions")


def _cache(specimen: Specimen) -> None:
    """Decoding with a cache equals one pass."""
    cache, pieces = Cache(_ROWS, _LENGTH), []
    for place in range(_LENGTH):
        cache.aim(slice(place, place + 1), place + 1)
        pieces.append(
            specimen.logits(specimen.ids[:, place, None], context=Context(torch.tensor([[place]]), cache=cache))
        )
    _expect_same(
        torch.cat(pieces, 1),
        specimen.logits(specimen.ids),
        "decoding with a cache differs from one pass; only attention may mix positions, once in a block",
    )


def _loop_counts(specimen: Specimen) -> None:
    """It runs at 1 to 3K loops, and a sweep equals single passes."""
    model, horizon = specimen.model, specimen.model.layout.loops
    counts = sorted({1, horizon, min(3 * horizon, MAX_LOOPS)})
    with torch.no_grad():
        swept = [model.lm_head(model.read_out(state)) for state in model.sweep(specimen.ids, counts)]
    for count, logits in zip(counts, swept, strict=True):
        _expect_same(
            logits, specimen.logits(specimen.ids, count), f"at {count} loops, a sweep differs from a single pass"
        )


def _recomputation(specimen: Specimen) -> None:
    """Recomputation gives the same gradients."""
    plain = specimen.gradients(specimen.ids)
    for specimen.model.recompute in ("loop", "block"):
        fault = f"the gradients change under train.recompute={specimen.model.recompute}; a pass must keep no state"
        _expect_same(specimen.gradients(specimen.ids), plain, fault)


def _gradients(specimen: Specimen) -> None:
    """Every parameter gets a gradient, on any data."""
    if problem := describe_untrained(specimen.config):
        raise Fault(problem)
    tokens = torch.arange(0, specimen.config.model.vocab_size, 24)
    batches = [*specimen.ids.split(1), *tokens[:, None, None].expand(-1, 1, 2)]
    reached = [set(specimen.gradients(ids)) for ids in batches]
    if data_dependent := sorted(set.union(*reached) - set.intersection(*reached)):
        raise Fault(
            f"{some_of(data_dependent)} gets a gradient only on some data, and ZeRO mixes up gradients when ranks "
            "differ so; use torch.where in place of if"
        )


def _shapes(specimen: Specimen) -> None:
    """No parameter is 0-d."""
    if scalars := [name for name, each in specimen.model.named_parameters() if each.ndim == 0]:
        raise Fault(f"{some_of(scalars)} is 0-d, which DeepSpeed cannot clip; give it the shape (1,)")


def _saving(specimen: Specimen) -> None:
    """It saves and loads."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            specimen.model.save(folder)
            saved, specimen.model = specimen.logits(specimen.ids), load_model(folder, trust_code=True)
            loaded = specimen.logits(specimen.ids)
        except RuntimeError as error:
            raise Fault(
                f"{blame_plugin(error) or error}; only parameters are saved, so make others in forward"
            ) from None
    _expect_same(loaded, saved, "the loaded model computes something else; only parameters are saved")


def _precision(specimen: Specimen) -> None:
    """It trains in bf16, with an fp32 state."""
    with autocast("bf16", torch.device("cpu")):
        specimen.gradients(specimen.ids)
        if specimen.model.train().unroll(specimen.model.embed(specimen.ids)).hidden.dtype != torch.float32:
            raise Fault("the state between loops is rounded to bf16")


def _compilation(specimen: Specimen) -> None:
    """What a GPU compiles is the same model, with no graph break."""
    if difference := fused.find_difference(specimen.model.train()):
        raise Fault(difference)
    torch.compiler.reset()
    for module in fused.compiled_as_written(specimen.model):
        module.compile(backend="eager", fullgraph=True, dynamic=False)
    try:
        specimen.model.train()
        collect(None, specimen.logits, specimen.ids, min(specimen.model.layout.loops, 3))
    except torch._dynamo.exc.TorchDynamoException as error:
        frames = getattr(error, "real_stack", None)
        place = f"{frames[-1].filename}, line {frames[-1].lineno}: " if frames else ""
        raise Fault(f"{place}a graph break ({str(error).splitlines()[0]}), which slows a GPU") from None


def _updates(specimen: Specimen) -> None:
    """The rates are sound, and sharding cannot change an update."""
    config, schedule = specimen.config, specimen.config.schedule(_STEPS)
    if not all(0 <= schedule.lr(step) < math.inf for step in range(1, _STEPS + 1)):
        raise Fault(f"optim.schedule {config.optim.schedule} gives a rate that is negative or not finite")
    gradients = torch.randn(3, 16)
    for rule in set(assign_rules(specimen.model, config.optim, config.codes).values()):

        def directions(columns: Tensor, kind: type = rule.optimizer) -> Tensor:
            optimizer = kind(config.optim, config.model)
            state = {name: torch.zeros(columns.shape[1]) for name in optimizer.moments}
            return torch.stack([optimizer.direction(row.clone(), state, n).clone() for n, row in enumerate(columns, 1)])

        sharded = torch.cat([directions(columns) for columns in gradients.chunk(2, 1)], 1)
        _expect_same(sharded, directions(gradients), f"{rule.name}'s direction is not elementwise, so shards change it")


_CHECKS: dict[str, Callable[[Specimen], None]] = {
    "runs": _runs,
    "state": _state,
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
    base = LoopedLM(replace(config, **plain, loop_norm=False, residual_scale=1.0, extensions={})).eval()  # type: ignore[arg-type]
    ids, shapes = torch.randint(config.vocab_size, (_ROWS, _LENGTH)), {k: v.shape for k, v in base.state_dict().items()}
    base.load_state_dict({k: v for k, v in model.state_dict().items() if shapes.get(k) == v.shape}, strict=False)
    if (model(ids).logits - base(ids).logits).abs().max() <= 1e-5:
        return "It starts as BaseLoop, so any difference is learned."
    return "It does not start as BaseLoop, so its start is part of what you compare."
