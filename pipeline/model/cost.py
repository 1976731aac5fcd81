"""Parameter and FLOP counts. The FLOPs are those of the products that a trial pass over a few tokens runs."""

import json
import operator
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from .block import hidden_matrices
from .config import ModelConfig
from .errors import ModelError
from .layout import MAX_LOOPS, Layout, continued
from .looped_lm import LoopedLM
from .state import Context, Site

_TOKENS = 16
_DRAWN_ELEMENTS = 2**16
_BATCHED = 1


def count_parameters(*modules: nn.Module) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def skeleton(config: ModelConfig) -> LoopedLM:
    """The model's shapes, without its memory."""
    with torch.device("meta"):
        return LoopedLM(config)


@dataclass(frozen=True)
class Cost:
    """A model's size and work. A run stores it, so that a report need not run the model's plugins."""

    parameters: int
    adapter_parameters: int
    embedding_parameters: int  # with the head
    loop_parameters: int  # the core and its adapters
    # Multiply-adds for one token, with attention counted as causal.
    prelude: int
    loops: list[int]  # of the first loops; `continued` gives the later ones
    read_out: int  # the coda and the head
    passes: list[list[int]]  # as `Layout.passes`

    @classmethod
    def of(cls, model: LoopedLM, seq_len: int) -> "Cost":
        work = _work_of(json.dumps(model.config.as_dict()), seq_len)
        return cls(
            parameters=count_parameters(model),
            adapter_parameters=count_parameters(*model.adapters),
            embedding_parameters=count_parameters(nn.ModuleList([model.embed_tokens, model.lm_head])),
            loop_parameters=count_parameters(model.core, *model.adapters),
            prelude=work.prelude,
            loops=work.loops,
            read_out=work.read_out,
            passes=work.passes,
        )

    def forward_flops(self, loops: int, read_outs: int = 1) -> int:
        """The FLOPs for one token: two for each multiply-add of every executed product. Training costs 3× this."""
        return _Work(self.prelude, self.loops, self.read_out, []).flops(loops, read_outs)

    def early_exit_flops(self, mean_loops: float) -> float:
        """An early exit reads the state out after every loop, to compare the last two."""
        fewer, share = int(mean_loops), mean_loops % 1
        return (1 - share) * self.forward_flops(fewer, fewer) + share * self.forward_flops(fewer + 1, fewer + 1)


def model_cost(config: ModelConfig, seq_len: int) -> Cost:
    return _model_cost(json.dumps(config.as_dict()), seq_len)


@cache
def _model_cost(settings: str, seq_len: int) -> Cost:
    return Cost.of(skeleton(ModelConfig(**json.loads(settings))), seq_len)


def forward_flops_per_token(model: LoopedLM, seq_len: int, loops: int | None = None) -> int:
    return Cost.of(model, seq_len).forward_flops(model.layout.loops if loops is None else loops)


def backward_work(config: ModelConfig, seq_len: int, trainable: Collection[str], is_truncated: bool = False) -> "_Work":
    """The backward pass's products if only these parameters train: one for each operand that needs a gradient.

    If it `is_truncated`, the work is that of the loops after one that ran without gradients.
    """
    return _work_of(json.dumps(config.as_dict()), seq_len, _Backward(frozenset(trainable), is_truncated))


def as_run(config: ModelConfig) -> Layout:
    """The layout, with the layers that each loop really runs. Only a plugin changes those."""
    return config.shape.with_passes(_work_of(json.dumps(config.as_dict()), _TOKENS).passes if config.plugins else ())


class _Work(NamedTuple):
    prelude: int
    loops: list[int]
    read_out: int
    passes: list[list[int]]  # empty if each loop runs each layer once

    def flops(self, loops: int, read_outs: int = 1) -> int:
        in_loops = sum(continued(self.loops, loop) for loop in range(loops))
        return 2 * (self.prelude + in_loops + read_outs * self.read_out)


class _Backward(NamedTuple):
    trainable: frozenset[str]
    is_truncated: bool


@cache
@torch.inference_mode(False)  # under it, products would reach the counter before torch takes them apart
def _work_of(settings: str, seq_len: int, backward: _Backward | None = None) -> _Work:
    model = skeleton(config := ModelConfig(**json.loads(settings))).train()
    # Far enough for every lag of the history to be in use, and for a cycle to show.
    loops = min(max(3 * config.shape.loops, 2 * config.history_window + 4), MAX_LOOPS)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(backward is not None and name in backward.trainable)
    with torch.device("cpu"), torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
        torch.default_generator.manual_seed(0)
        try:
            _hollow(model)
            # This trial comes first, so that work which a plugin does only once stays out of the count.
            at_horizon = _Trial(model, seq_len, 1, _TOKENS, config.shape.loops, None).passes if config.plugins else []
            work = _per_token(model, seq_len, loops, backward)
        except Exception as error:
            warnings.warn(
                f"the model cannot run on a CPU ({error!r}), so each matrix counts as used once", stacklevel=1
            )
            return _by_size(model, seq_len, 2 if backward else 1)
    if at_horizon != work.passes[: len(at_horizon)]:
        raise ModelError("which layers a loop runs may depend on state.loop, but not on how many loops are planned")
    return work._replace(passes=[]) if all(each == [*range(config.shape.core)] for each in work.passes) else work


def _hollow(model: LoopedLM) -> None:
    """Give a skeleton values: random ones where they are few, and elsewhere one number that takes no memory."""
    weights = {
        name: torch.randn(each.shape if each.numel() < _DRAWN_ELEMENTS else ()).expand(each.shape)
        for name, each in model.named_parameters()
    }
    model.load_state_dict(weights, strict=False, assign=True)
    model.tie_head()


def _per_token(model: LoopedLM, seq_len: int, loops: int, backward: _Backward | None) -> _Work:
    """What one more sequence adds. Work that all sequences share, such as a time gate's, does not count."""
    length = min(_TOKENS, seq_len)
    one, two = (_Trial(model, seq_len, rows, length, loops, backward) for rows in (1, 2))
    macs = (two.macs - one.macs) / length
    if macs[..., _BATCHED].any():  # attention that is written out as products grows with the sequence
        longer = (_Trial(model, seq_len, 1, 2 * length, loops, backward).macs - (2 * one.macs - two.macs)) / (
            2 * length
        )
        macs[..., _BATCHED] += (longer - macs)[..., _BATCHED].clamp(min=0) * (seq_len - length) / length
    prelude, *in_loops, read_out = macs.sum(-1).round().long().tolist()
    by_loop = [
        in_blocks + max(outside, _declared(model, loop) * operands)
        for loop, ((outside, in_blocks), operands) in enumerate(zip(in_loops, two.declared_operands, strict=True))
    ]
    return _Work(sum(prelude), by_loop[bool(backward and backward.is_truncated) :] or [0], sum(read_out), two.passes)


def _declared(model: LoopedLM, loop: int) -> int:
    """The adapters' own count for a loop. That of history is for its whole window."""
    window, history = model.config.history_window, model.history
    lags = 0 if history is None else history.macs_per_token() // window * min(window, max(loop - 1, 0))
    return lags + sum(adapter.macs_per_token() for adapter in model.adapters if adapter is not history)


def _by_size(model: LoopedLM, seq_len: int, uses: int) -> _Work:
    """An estimate, for a plugin that runs only on a GPU. Each matrix has so many `uses`."""

    def macs(blocks: nn.ModuleList) -> int:
        attention = model.config.num_attention_heads * model.config.head_dim * seq_len
        return sum(matrix.numel() for matrix in hidden_matrices(*blocks)) + len(blocks) * attention

    sizes = (each.macs_per_token() or sum(map(Tensor.numel, each.hidden_matrices())) for each in model.adapters)
    read_out = macs(model.coda) + model.lm_head.weight.numel()
    return _Work(uses * macs(model.prelude), [uses * (macs(model.core) + sum(sizes))], uses * read_out, [])


class _Trial:
    """One pass over a few tokens. `macs` is [stage, whether in a block, whether in a batched product].

    The stages are the prelude, each loop, and the read-out. With `backward`, it counts what that pass would run.
    """

    _known: ClassVar[dict[Any, list[float]]] = {}  # by kind of block

    def __init__(
        self, model: LoopedLM, seq_len: int, rows: int, length: int, loops: int, backward: _Backward | None
    ) -> None:
        self.model, self.seq_len, self.length, self._backward = model, seq_len, length, backward
        self.declared_operands: list[int] = []  # for each loop, how often the adapters' own kernels count
        self.window: int | None = None
        self.passes: list[list[int]] = []
        self._stages: list[list[list[float]]] = []
        self._is_in_block = False
        ids = torch.randint(model.config.vocab_size, (rows, length))
        with torch.set_grad_enabled(backward is not None), _Attention(self), _Products(self):
            self._run(ids, loops)
        self.macs = torch.tensor(self._stages, dtype=torch.float64)

    def add(self, macs: float, *operands: Tensor, is_batched: bool = False) -> None:
        self._stages[-1][self._is_in_block][is_batched] += macs * self._times(*operands)

    def _times(self, *operands: Tensor) -> int:
        """How often a product counts."""
        return sum(each.requires_grad for each in operands) if self._backward else 1

    def _stage(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._stages.append([[0.0, 0.0], [0.0, 0.0]])
        return function(*arguments)

    def _run(self, ids: Tensor, loops: int) -> None:
        model, horizon = self.model, self.model.layout.loops
        state = at_horizon = self._stage(model.embed, ids, loops, Context(tap=self._tap))
        for loop in range(loops):
            self.passes.append([])
            try:
                with torch.set_grad_enabled(self._backward is not None and loop >= self._backward.is_truncated):
                    state = self._stage(model.step, state)
            except Exception:
                if loop < horizon:
                    raise
                del self.passes[-1], self._stages[-1]  # a plugin may have parameters for only K loops
                break
            self.declared_operands.append(self._times(state.hidden, state.hidden))
            at_horizon = state if loop < horizon + bool(self._backward) else at_horizon
        hidden = self._stage(model.read_out, at_horizon)
        scales = model.lm_head.scales()
        head = model.lm_head.weight if scales is None or not scales.requires_grad else scales
        self.add(hidden.numel() * model.config.vocab_size, hidden, head)

    def _tap(self, site: Site, x: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
        block, config = getattr(self.model, site.part)[site.layer], self.model.config
        if site.part == "core":
            self.passes[-1].append(site.layer)
        self.window, self._is_in_block = self.model.window_of(site.part, site.layer), True
        # Looped's own blocks cost the same in every loop, so one run of each kind is enough.
        sizes = (self.window, self.seq_len, config.head_dim, x.shape, *(each.shape for each in block.parameters()))
        kind, counts = (type(block), str(config.extensions), *sizes), self._stages[-1][True]
        if config.plugins or self._backward:
            x = run(x)
        elif kind not in self._known:
            before, x = counts[:], run(x)
            self._known[kind] = list(map(operator.sub, counts, before))
        else:
            counts[:] = map(operator.add, counts, self._known[kind])
        self.window, self._is_in_block = None, False
        return x


class _Attention(TorchFunctionMode):
    """torch's own count of attention is 0 on a CPU. This one is for whole sequences, of which a token sees a part."""

    def __init__(self, trial: _Trial) -> None:
        self._trial = trial

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not F.scaled_dot_product_attention:
            return function(*args, **kwargs or {})
        given = dict(zip(("query", "key", "value"), args, strict=False)) | (kwargs or {})
        trial, query, value, keys = self._trial, given["query"], given["value"], given["key"].shape[-2]
        if query.shape[-2] == trial.length and keys % trial.length == 0:  # otherwise it is not over the tokens
            window = min(trial.window or trial.seq_len, trial.seq_len)
            keys = keys // trial.length * (window - window**2 / (2 * trial.seq_len))  # the mean in reach
        output = query.new_empty(*query.shape[:-1], value.shape[-1]).normal_()
        output.requires_grad_(any(given[name].requires_grad for name in ("query", "key", "value")))
        trial.add(query.shape[:-1].numel() * keys * (query.shape[-1] + value.shape[-1]), output, output)
        return output


class _Products(TorchDispatchMode):
    """A product with a weight gives random numbers. Any other is computed, as a plugin may keep it as a constant."""

    def __init__(self, trial: _Trial) -> None:
        super().__init__()
        self._trial = trial
        self._weights = {each.untyped_storage().data_ptr() for each in trial.model.parameters()}

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, packet = kwargs or {}, function.overloadpacket
        has_weight = packet is torch.ops.aten.mm and args[1].untyped_storage().data_ptr() in self._weights
        if has_weight or packet.__name__.endswith("grouped_mm"):  # torch counts grouped products as nothing
            self._trial.add(args[0].numel() * args[1].shape[-1], *args[:2])
            return args[0].new_empty(*args[0].shape[:-1], args[1].shape[-1]).normal_()
        output = function(*args, **kwargs)
        if packet in flop_registry:
            is_batched = packet in (torch.ops.aten.bmm, torch.ops.aten.baddbmm)
            factors = args[1:3] if packet in (torch.ops.aten.addmm, torch.ops.aten.baddbmm) else args[:2]
            self._trial.add(flop_registry[packet](*args, **kwargs, out_val=output) / 2, *factors, is_batched=is_batched)
        return output
