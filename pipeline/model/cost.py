"""Parameter and FLOP counts. The FLOPs are those of the products that a trial pass runs, on shapes alone."""

import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from .block import hidden_matrices
from .config import ModelConfig
from .layout import MAX_LOOPS, Layout, continued
from .looped_lm import LoopedLM
from .state import Context, Site

_TOKENS_WITH_VALUES = 32
_DRAWN_ELEMENTS = 2**20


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
            read_out=work.read_out + model.config.hidden_size * model.config.vocab_size,
            passes=[] if all(each == [*range(model.layout.core)] for each in work.passes) else work.passes,
        )

    def forward_flops(self, loops: int, read_outs: int = 1) -> int:
        """The FLOPs for one token: two for each multiply-add of every executed product. Training costs 3× this."""
        later = sum(continued(self.loops, loop) for loop in range(len(self.loops), loops))
        return 2 * (self.prelude + sum(self.loops[:loops]) + later + read_outs * self.read_out)

    def with_passes(self, layout: Layout) -> Layout:
        return replace(layout, passes=tuple(map(tuple, self.passes)))


def forward_flops_per_token(model: LoopedLM, seq_len: int, loops: int | None = None) -> int:
    return Cost.of(model, seq_len).forward_flops(model.layout.loops if loops is None else loops)


def as_run(config: ModelConfig, loops: int) -> Layout:
    """The layout, with the layers that each of so many loops really runs. Only a plugin changes those."""
    if not config.plugins:
        return config.shape
    passes = _work_of(json.dumps(config.as_dict()), _TOKENS_WITH_VALUES, loops).passes
    is_usual = all(each == [*range(config.shape.core)] for each in passes)
    return config.shape if is_usual else replace(config.shape, passes=tuple(map(tuple, passes)))


class _Work(NamedTuple):
    prelude: int
    loops: list[int]
    read_out: int  # without the head
    passes: list[list[int]]


@cache
@torch.inference_mode(False)  # under it, products would reach the counter before torch takes them apart
def _work_of(settings: str, seq_len: int, loops: int | None = None) -> _Work:
    model = skeleton(config := ModelConfig(**json.loads(settings))).eval()
    if loops is None and any(getattr(adapter, "is_time_conditioned", False) for adapter in model.adapters):
        loops = config.shape.loops  # its loops depend on how many there are
    # By default, far enough for every lag of the history to be in use, and for a cycle to show.
    loops = loops or min(max(3 * config.shape.loops, 2 * config.history_window + 4), MAX_LOOPS)
    with torch.no_grad(), torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
        torch.default_generator.manual_seed(0)
        try:
            return _per_token(model, seq_len, seq_len, loops)
        except Exception:  # shapes do not suffice where they depend on values, as when tokens are routed by a mask
            model.to_empty(device="cpu")  # large matrices stay untouched, and so take no memory
        try:
            for parameter in model.parameters():
                if parameter.numel() < _DRAWN_ELEMENTS:
                    parameter.normal_()
            return _per_token(model, _TOKENS_WITH_VALUES, seq_len, loops)
        except Exception as error:
            warnings.warn(
                f"the model cannot run on a CPU ({error!r}), so each matrix counts as used once", stacklevel=1
            )
            return _by_size(model, seq_len)


def _per_token(model: LoopedLM, length: int, seq_len: int, loops: int) -> _Work:
    """What one more sequence adds. Work that all sequences share, such as a time gate's, does not count."""
    one, two = (_Counter(model, seq_len) for _ in range(2))
    totals = zip(one.stages(1, length, loops), two.stages(2, length, loops), strict=True)
    added = [(0, 0), *((in_blocks - a, outside - b) for (a, b), (in_blocks, outside) in totals)]
    stages = [[round((now - before) / length) for before, now in zip(*pair, strict=True)] for pair in pairwise(added)]
    declared = sum(adapter.macs_per_token() for adapter in model.adapters)
    by_loop = [in_blocks + max(outside, declared) for in_blocks, outside in stages[1:-1]]
    return _Work(sum(stages[0]), by_loop, sum(stages[-1]), two.passes[: len(by_loop)])


def _by_size(model: LoopedLM, seq_len: int) -> _Work:
    def macs(blocks: nn.ModuleList) -> int:
        attention = model.config.num_attention_heads * model.config.head_dim * seq_len
        return sum(matrix.numel() for matrix in hidden_matrices(*blocks)) + len(blocks) * attention

    sizes = (each.macs_per_token() or sum(map(Tensor.numel, each.hidden_matrices())) for each in model.adapters)
    return _Work(macs(model.prelude), [macs(model.core) + sum(sizes)], macs(model.coda), [])


def _made_up(like: Tensor, shape: Sequence[int]) -> Tensor:
    return like.new_empty(shape) if like.is_meta else like.new_empty(shape).normal_()


class _Counter:
    """Counts multiply-adds, and computes no product: each gives random numbers of the right shape."""

    _known: ClassVar[dict[Any, float]] = {}  # by kind of block

    def __init__(self, model: LoopedLM, seq_len: int) -> None:
        self.model, self.seq_len = model, seq_len
        self.window: int | None = None
        self.macs = self._in_blocks = 0.0
        self.passes: list[list[int]] = []

    def stages(self, rows: int, length: int, loops: int) -> list[tuple[float, float]]:
        """The running totals inside and outside the blocks: after the prelude, after each loop, and after the coda."""
        with _Attention(self), _Products(self):
            ids = torch.randint(self.model.config.vocab_size, (rows, length), device=self.model.lm_head.weight.device)
            return [(self._in_blocks, self.macs - self._in_blocks) for _ in self._run(ids, loops)]

    def _run(self, ids: Tensor, loops: int) -> Iterator[object]:
        model, horizon = self.model, self.model.layout.loops
        yield (state := model.embed(ids, loops, Context(tap=self._tap)))
        read = state
        for loop in range(loops):
            before = self.macs, self._in_blocks
            self.passes.append([])
            try:
                yield (state := model.step(state))
            except Exception:
                if loop < horizon:
                    raise
                self.macs, self._in_blocks = before
                break  # a plugin may have parameters for only K loops
            read = state if loop < horizon else read
        yield model.read_out(read)

    def _tap(self, site: Site, x: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
        block, self.window = getattr(self.model, site.part)[site.layer], self.model.window_of(site.part, site.layer)
        if site.part == "core":
            self.passes[-1].append(site.layer)
        # Looped's own blocks cost the same in every loop, so one run of each kind is enough.
        config, before = self.model.config, self.macs
        sizes = (self.window, self.seq_len, config.head_dim, x.shape, *(each.shape for each in block.parameters()))
        kind = None if config.plugins else (type(block), str(config.extensions), *sizes)
        if kind in self._known:
            self.macs += self._known[kind]
        else:
            x = run(x)
            self._known.update({kind: self.macs - before} if kind else {})
        self._in_blocks, self.window = self._in_blocks + self.macs - before, None
        return x


class _Attention(TorchFunctionMode):
    """torch's own count of attention is 0 on a CPU, and the whole square on the meta device."""

    def __init__(self, counter: _Counter) -> None:
        self._counter = counter

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not F.scaled_dot_product_attention:
            return function(*args, **kwargs or {})
        given = dict(zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args, strict=False))
        given |= kwargs or {}
        query, value, keys, length = given["query"], given["value"], given["key"].shape[-2], self._counter.seq_len
        if given.get("is_causal") or given.get("attn_mask") is not None:
            window = min(self._counter.window or length, length)
            keys = keys / query.shape[-2] * (window - window**2 / (2 * length))  # the mean in reach
        self._counter.macs += query[..., 0].numel() * keys * (query.shape[-1] + value.shape[-1])
        return _made_up(query, (*query.shape[:-1], value.shape[-1]))


class _Products(TorchDispatchMode):
    def __init__(self, counter: _Counter) -> None:
        super().__init__()
        self._counter = counter

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operator = kwargs or {}, function.overloadpacket
        if operator.__name__.endswith("grouped_mm"):  # torch counts these as nothing
            a, b = args[:2]
            self._counter.macs += a.numel() * b.shape[-1]
            return _made_up(a, (*a.shape[:-1], b.shape[-1]))
        if operator not in flop_registry:
            return function(*args, **kwargs)
        shapes = [each.to("meta") if isinstance(each, Tensor) else each for each in args]
        output = function(*shapes, **kwargs)
        self._counter.macs += flop_registry[operator](*shapes, **kwargs, out_val=output) / 2
        return _made_up(args[0], output.shape)
