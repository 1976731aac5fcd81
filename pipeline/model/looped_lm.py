"""The loop, written once: embed → step → read out. Training, evaluation, analysis and generation all drive it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .block import AttentionInputs, Linear, Modulation, RMSNorm, at_least_fp32, rotation
from .conditioning import Gates, Scheme
from .config import ModelConfig
from .errors import ModelError
from .folder import ModelFolder, write_model
from .layout import check_loops, check_path
from .registry import HISTORY, VARIANTS
from .state import Context, LoopState, Noise, Part, Site
from .variants import Variant

Recompute = Literal["none", "loop", "block"]
T = TypeVar("T")


@dataclass(frozen=True)
class Output:
    logits: Tensor


class LoopedLM(nn.Module):
    """`model(input_ids, loops=r).logits` runs the core r times; by default, as often as in training."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.layout = config.shape
        self.variant: Variant = VARIANTS[config.variant]()
        self.recompute: Recompute = "none"

        width, vocabulary, std = config.hidden_size, config.vocab_size, config.initializer_range
        self.embed_tokens = nn.Embedding.from_pretrained(torch.empty(vocabulary, width).normal_(std=std), freeze=False)
        self.prelude = nn.ModuleList(self.variant.block(config) for _ in range(self.layout.prelude))
        self.core = nn.ModuleList(self.variant.block(config) for _ in range(self.layout.core))
        self.coda = nn.ModuleList(self.variant.block(config) for _ in range(self.layout.coda))
        self.norm = RMSNorm(width, config.rms_norm_eps)
        with torch.device("meta" if config.tie_word_embeddings else self.embed_tokens.weight.device):
            self.lm_head = Linear(width, vocabulary, std)
        self.tie_head()
        # Adapters come last, so that one seed gives every arm the same trunk.
        self.initial = self.variant.initial(config)
        self.history = HISTORY.build(config.history, config)
        self.time = self.variant.time(config)
        self.variant.initialise(self, config)

    def forward(self, input_ids: Tensor, loops: int | None = None, attention_mask: Tensor | None = None) -> Output:
        loops = None if loops is None else check_loops(loops)  # `embed` would take [7, 14] for two uneven steps
        if attention_mask is not None and attention_mask.shape != input_ids.shape:
            shapes = f"{list(input_ids.shape)}, not {list(attention_mask.shape)}"
            raise ModelError(f"attention_mask: expected the shape of input_ids, {shapes}")
        context = None if attention_mask is None else Context.padded(attention_mask, input_ids.shape[-1])
        state = self.unroll(self.embed(input_ids, loops, context))
        return Output(self.lm_head(self.read_out(state)))

    def embed(
        self, input_ids: Tensor, loops: int | Sequence[int] | None = None, context: Context | None = None
    ) -> LoopState:
        """The state before the first loop. `loops` is a count, or the relative sizes of uneven time steps."""
        if input_ids.ndim != 2 or 0 in input_ids.shape:
            raise ModelError(f"input_ids: expected a shape of [batch, length], not {list(input_ids.shape)}")
        path = check_path(self.layout.loops if loops is None else loops)
        context = context or Context()
        positions = context.positions
        if positions is None:
            positions = torch.arange(input_ids.shape[1], device=input_ids.device)[None]

        x = self.variant.scale_embedding(at_least_fp32(self.embed_tokens(input_ids)))
        state = LoopState(x, x, (), 0, path, rotation(self.config, positions), context)
        anchor = self._run("prelude", x, state)
        noise = Noise(self._noise_keys(input_ids, context), positions, self.config.hidden_size)
        hidden = self.variant.first_state(self.config, anchor, noise, self.training)
        return replace(state, hidden=hidden, anchor=hidden if self.config.noise_in_injection else anchor)

    def step(self, state: LoopState) -> LoopState:
        """One loop."""
        hidden = self._call(self._next_hidden, state.hidden, state, recompute=self.recompute == "loop")
        keeps_history = self.history is not None and state.loop > 0
        earlier = (state.hidden, *state.earlier)[: self.config.history_window] if keeps_history else ()
        return replace(state, hidden=hidden, earlier=earlier, loop=state.loop + 1)

    def read_out(self, state: LoopState) -> Tensor:
        """The coda and the final norm. `lm_head` turns the result into logits."""
        hidden = self.norm(state.hidden) if self.variant.norm_before_coda else state.hidden
        return self.norm(self._run("coda", hidden, state))

    def unroll(self, state: LoopState, until: int | None = None) -> LoopState:
        """Step until `until` loops are done; by default, all that were planned."""
        for _ in range(state.loop, len(state.path) if until is None else until):
            state = self.step(state)
        return state

    def sweep(
        self, input_ids: Tensor, loop_counts: Iterable[int], context: Context | None = None
    ) -> Iterator[LoopState]:
        """The last state at each loop count, in rising order, from one unrolling where the model allows it."""
        counts = sorted({check_loops(count) for count in loop_counts})
        if not counts:
            return
        state = self.embed(input_ids, counts[-1], context)
        for count in counts:
            if self.is_time_conditioned:
                yield self.unroll(replace(state, path=(1,) * count))
            else:
                state = self.unroll(state, count)
                yield state

    @property
    def is_time_conditioned(self) -> bool:
        """If so, the states at r loops are not a prefix of those at r + 1."""
        return self.time is not None

    @property
    def adapters(self) -> list[Scheme]:
        return [adapter for adapter in (self.initial, self.history, self.time) if adapter is not None]

    @property
    def blocks(self) -> list[nn.Module]:
        return [*self.prelude, *self.core, *self.coda]

    def tie_head(self) -> None:
        if self.config.tie_word_embeddings:
            self.lm_head.weight = self.embed_tokens.weight

    def save(
        self,
        folder: str | PathLike[str],
        tokenizer: str | PathLike[str] | None = None,
        eos_token: str | None = None,
        lineage: dict[str, Any] | None = None,
    ) -> None:
        """Write a model folder. Evaluation and generation need its `tokenizer` (a tokenizer.json) and `eos_token`."""
        write_model(folder, self.config, dict(self.named_parameters()), tokenizer, eos_token, lineage)

    def _next_hidden(self, hidden: Tensor, state: LoopState) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            gates = Gates() if self.time is None else self.time(*state.clock)
            x = self._inject(hidden, state)
        y = self._run("core", x, state, gates.blocks)
        if gates.loop is None:
            return y
        return torch.lerp(hidden if self.config.loop_gate_base == "state" else x, y, gates.loop)

    def _inject(self, hidden: Tensor, state: LoopState) -> Tensor:
        def with_initial(x: Tensor) -> Tensor:
            return x if self.initial is None else self.initial(x, state.anchor)

        def with_history(x: Tensor) -> Tensor:
            return self.history(x, hidden, state.earlier) if self.history is not None and state.earlier else x

        if self.config.injection_order == "history_first":
            return with_initial(with_history(hidden))
        return with_history(with_initial(hidden))

    def _run(self, part: Part, x: Tensor, state: LoopState, modulations: Sequence[Modulation] | None = None) -> Tensor:
        context = state.context
        first_depth = 0 if part == "prelude" else self.layout.prelude + state.loop * self.layout.core
        recompute = self.recompute == "block" or (self.recompute == "loop" and part != "core")
        for layer, block in enumerate(getattr(self, part)):
            site = Site(part, layer, state.loop, first_depth + layer)
            remember = None if context.cache is None else partial(context.cache.update, site)
            inputs = AttentionInputs(*state.rotation, context.mask, remember)
            run = partial(block, inputs=inputs, modulation=modulations[layer] if modulations else Modulation())
            x = self._call(run, x, recompute=recompute) if context.tap is None else context.tap(site, x, run)
        return x

    @staticmethod
    def _call(function: Callable[..., T], *arguments: Any, recompute: bool) -> T:
        if recompute and torch.is_grad_enabled():
            # The reentrant kind reduces a shared weight's gradient once per use, which ZeRO-2 cannot take.
            return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)
        return function(*arguments)

    def _noise_keys(self, input_ids: Tensor, context: Context) -> Tensor:
        if context.noise_keys is not None:
            return context.noise_keys
        if self.training:
            return torch.randint(2**62, input_ids.shape[:1], device=input_ids.device)
        return torch.full(input_ids.shape[:1], self.config.noise_seed, device=input_ids.device)


def assemble(config: ModelConfig, weights: Mapping[str, Tensor], source: object = "weights") -> LoopedLM:
    """An fp32 model made of `weights`, without the cost of drawing random ones first."""
    with torch.device("meta"):
        model = LoopedLM(config)
    expected = {name: list(parameter.shape) for name, parameter in model.named_parameters()}
    found = {name: list(tensor.shape) for name, tensor in weights.items()}
    for name in sorted(expected.keys() | found.keys()):
        if expected.get(name) != found.get(name):
            wanted, held = expected.get(name, "no such tensor"), found.get(name, "missing")
            raise ModelError(f"{source}: {name} is {held}, but the config calls for {wanted}")
    # Copies are aligned in memory as a mapped file is not, and alignment changes the last bits of a product.
    copies = {name: tensor.to(torch.float32, copy=True) for name, tensor in weights.items()}
    model.load_state_dict(copies, strict=False, assign=True)
    model.tie_head()
    return model


def load_model(folder: str | PathLike[str], device: str | torch.device = "cpu") -> LoopedLM:
    """The model in `folder`, in fp32 and in evaluation mode."""
    opened = ModelFolder.open(folder)
    return assemble(opened.config, opened.read_weights(), opened.weights).to(device).eval()
