"""Tiny trial steps, which show before a run starts what training's code computes and which parameters it reaches."""

import json
from collections import Counter
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache

import torch
from torch import Tensor

from data_prep import IGNORE
from looped_common.errors import some_of
from looped_common.progress import warn
from pipeline.inference.batches import MicroBatch
from pipeline.inference.probe import fixed_batch, fixed_model, fixed_numbers, in_brief
from pipeline.model import LoopedLM, ModelConfig
from pipeline.model.cost import count_parameters, skeleton
from pipeline.model.hidden_state import find_hidden_state
from pipeline.model.registry import blame_plugin
from pipeline.train.config import RunConfig
from pipeline.train.cost import typical_paths
from pipeline.train.draws import Paths
from pipeline.train.freezing import freeze, trainable_parameters
from pipeline.train.losses import cross_entropy
from pipeline.train.objectives import OBJECTIVES, Objective, measure
from pipeline.train.optimizers import OPTIMIZERS, SCHEDULES, assign_rules
from pipeline.train.settings import OptimSettings, TrainSettings

TINY_WIDTHS = {
    "model.hidden_size": 32,
    "model.intermediate_size": 48,
    "model.num_attention_heads": 4,
    "model.num_key_value_heads": 2,
    "model.head_dim": 8,
    "model.vocab_size": 97,
}
_TINY_KEYS = {key.removeprefix("model."): size for key, size in TINY_WIDTHS.items()}
_MOST_TRIAL_PARAMETERS = 300_000_000
_BATCH, _FEWEST_BATCHES = (4, 32), 8  # enough tokens to reach a part that only some of them use
# The values are spelled out, so that a change of a default is not taken for a change of code.
_TRAIN = TrainSettings(entropy_weight=0.3, shortcut_weight=0.5, consistency_weight=0.7, loop_weights="linear")
_TRAIN = _TRAIN.model_copy(update={"teacher_loops": 1, "distill_weight": 0.6, "distill_temperature": 1.5})
_OPTIM = OptimSettings(lr=1, warmup=0.2, decay=0.4, final_lr=0.1, momentum=0.8, beta1=0.7, beta2=0.6, eps=0.01)


def probe_training(config: RunConfig) -> dict[str, str]:
    """What each of Looped's parts that the run uses computes on fixed inputs. A plugin counts by its text instead."""
    optimizers = dict.fromkeys([*config.optimizer_names, "adamw"])
    used = [(OBJECTIVES, config.train.objective, _probe_objective), (SCHEDULES, config.optim.schedule, _probe_schedule)]
    used += [(OPTIMIZERS, name, _probe_optimizer) for name in optimizers]
    found = {f"{registry.key} {name}": probe(name) for registry, name, probe in used if name in registry}
    return {"the loss": _probe_loss(), **found}


def _weighted_sum(values: Tensor | None) -> Tensor | float:
    return 0 if values is None else (values.detach().double() * fixed_numbers(*values.shape).cos()).sum()


@cache
@torch.enable_grad()
def _probe_loss() -> str:
    hidden, head = fixed_numbers(5, 8).requires_grad_(), (4 * fixed_numbers(11, 8)).requires_grad_()
    total, _ = cross_entropy(hidden, head, fixed_batch().inputs[0], fixed_numbers(5).abs())
    total.backward()
    return in_brief(map(_weighted_sum, (total, hidden.grad, head.grad)))


@cache
@torch.enable_grad()
def _probe_objective(name: str) -> str:
    model = fixed_model(variant="ouro" if name == "exit_gate" else "standard")
    paths = Paths(2, shortcut=(2,) if name == "final" else ())
    teacher = fixed_model().requires_grad_(False) if OBJECTIVES[name].uses_teacher else None
    loss = _backward(model, OBJECTIVES[name](_TRAIN, model.config), fixed_batch(), paths, teacher)
    return in_brief(map(_weighted_sum, (loss, model.embed_tokens.weight.grad)))


@cache
def _probe_optimizer(name: str) -> str:
    optimizer = OPTIMIZERS[name](_OPTIM, fixed_model().config)
    state = {moment: 0 * fixed_numbers(12) for moment in optimizer.moments}
    steps = [optimizer.direction(gradient, state, count) for count, gradient in enumerate(fixed_numbers(2, 12), 1)]
    return in_brief(_weighted_sum(optimizer.transform(step.view(1, 3, 4))) for step in steps)


@cache
def _probe_schedule(name: str) -> str:
    return in_brief(map(SCHEDULES[name](_OPTIM, 10).lr, (1, 5, 8, 10)))


def _backward(
    model: LoopedLM, objective: Objective, batch: MicroBatch, paths: Paths, teacher: LoopedLM | None
) -> Tensor:
    targets = (batch.labels != IGNORE).sum().to(model.lm_head.weight.dtype)
    losses = measure(model, objective, batch, paths, targets, teacher)
    if (loss := losses.get("objective", losses["loss"])).requires_grad:
        loss.backward()
    return loss


def perturbed_model(config: ModelConfig) -> LoopedLM:
    """A fresh model with every parameter moved off its start, so that no adapter is a no-op."""
    model = LoopedLM(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.03 if parameter.ndim >= 2 else 0.1)
    return model


def stand_in_teacher(config: RunConfig, model: LoopedLM) -> LoopedLM | None:
    """A teacher for a trial of `model`, which has another vocabulary than the real one."""
    if not config.train.teacher:
        return None
    widths = _TINY_KEYS | {"vocab_size": model.config.vocab_size}
    return perturbed_model(ModelConfig(family="llama", layout="1x1", **widths)).eval().requires_grad_(False)  # type: ignore[arg-type]


def find_untrained(config: RunConfig) -> list[str]:
    """The trainable parameters that get no gradient at any loop count that the run can draw."""
    trial = config.model_dump(include={"model", "train", "plugins"}, exclude={"train": {"seed", "compile"}})
    return _find_untrained(json.dumps(trial))


def describe_plugin_fault(config: RunConfig) -> str | None:
    """The reason to refuse a run whose plugins keep state between calls, or ignore the window."""
    keys, recomputes = json.dumps(config.model.as_dict()), config.train.recompute != "none"
    return _describe_plugin_fault(keys, recomputes) if config.model.plugins else None


@cache
def _describe_plugin_fault(settings: str, recomputes: bool) -> str | None:
    for keys in (json.loads(settings) | widths for widths in (_TINY_KEYS, {})):  # a plugin may fit only its real widths
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), suppress(Exception):
            torch.default_generator.manual_seed(0)
            model = perturbed_model(ModelConfig(**keys))
            problem = find_hidden_state(model.eval(), recomputes) or find_hidden_state(model.train(), recomputes)
            return problem or describe_ignored_window(model.eval())
    return None


@torch.no_grad()
def describe_ignored_window(model: LoopedLM) -> str | None:
    kinds = model.attention_kinds
    if all(kind.window is None for kind in kinds):
        return None
    ids, outputs = torch.arange(8)[None] % model.config.vocab_size, []
    for size in (2, 8):
        model.attention_kinds = [kind._replace(window=kind.window and size) for kind in kinds]
        outputs.append(model.read_out(model.unroll(model.embed(ids))))
    model.attention_kinds = kinds
    return "the model's attention ignores its window; let it call `attend`" if torch.equal(*outputs) else None


def describe_untrained(config: RunConfig) -> str | None:
    """The reason to refuse a run, if it has parameters with no gradient that `train.allow_untrained` does not cover."""
    allowed = config.train.allow_untrained
    if allowed is True:
        return None
    names = [name for name in find_untrained(config) if not any(fnmatchcase(name, each) for each in allowed or ())]
    if not names:
        return None
    return (
        f"no gradient can reach {some_of(names)}, so training would never learn them; change train.objective, "
        "train.backprop_loops, train.trainable or the model or, if it is meant, set train.allow_untrained=true"
    )


@torch.enable_grad()
def trains_exit_gate(config: RunConfig) -> bool:
    if not config.model.has_exit_gate:
        return False
    model = skeleton(config.model)
    logit = model.variant.exit_logit(torch.empty(1, 1, config.model.hidden_size, device="meta"))
    if logit is None or not logit.requires_grad:
        return True  # a gate that is a fixed rule has nothing to learn
    logit.sum().backward()
    rules, untrained = assign_rules(config.skeleton(), config.optim, config.codes), find_untrained(config)
    gate = [name for name, parameter in model.named_parameters() if parameter.grad is not None]
    return any(name in rules and name not in untrained and rules[name].lr_scale > 0 for name in gate)


@cache
def _find_untrained(settings: str) -> list[str]:
    config = RunConfig.model_validate(json.loads(settings))
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        for widths in (TINY_WIDTHS, {}):  # a plugin may fit only its real widths
            if not widths and count_parameters(skeleton(config.model)) > _MOST_TRIAL_PARAMETERS:
                break
            try:
                return _without_gradient(perturbed_model(config.updated(widths).model).train(), config)
            except Exception as error:
                problem = blame_plugin(error) or repr(error)
    warn(f"the model cannot take a trial step on a CPU ({problem}), so parameters with no gradient go unnoticed")
    return []


def _without_gradient(model: LoopedLM, config: RunConfig) -> list[str]:
    commonest = (paths for paths, _ in Counter(typical_paths(config)).most_common())
    distinct = list({(paths.loops, len(paths.shortcut)): paths for paths in commonest}.values())
    left, device = trainable_parameters(freeze(model, config.train.trainable)), model.lm_head.weight.device
    teacher = stand_in_teacher(config, model)
    for paths in distinct * -(-_FEWEST_BATCHES // len(distinct)):
        batch = MicroBatch.of_text(torch.randint(model.config.vocab_size, _BATCH, device=device))
        _backward(model, config.objective(), batch, paths, teacher)
        left = {name: each for name, each in left.items() if each.grad is None or not each.grad.any()}
        if not left:
            break
    return list(left)
