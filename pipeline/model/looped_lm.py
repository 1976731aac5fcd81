"""The loop, written once: embed → step → read out. Training, evaluation, analysis and generation all drive it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from os import PathLike
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from .auxiliary import call
from .block import AttentionInputs, Head, Modulation, Window, at_least_fp32, draw_normal
from .conditioning import Gates, Scheme
from .config import ModelConfig
from .errors import ChangedCode, ModelError
from .folder import ModelFolder, write_model
from .layout import check_loops, check_path
from .probe import Probe, find_change, take_probe
from .rope import frequencies, rotation
from .state import Context, Core, LoopState, Noise, Part, Site
from .variants import LoopPart, Variant

Recompute = Literal["none", "loop", "block"]
Watch = Callable[[LoopState], object]


@dataclass(frozen=True)
class Output:
    logits: Tensor


class LoopedLM(nn.Module):
    """`model(input_ids, loops=r).logits` runs the core r times; by default, as often as in training."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.layout = config.shape
        self.recompute: Recompute = "none"
        self.changed_code: str | None = None  # a hash of the model's outputs, if they differ from when it was saved
        variant: type[Variant] = config.part("variant")

        embeddings = draw_normal(torch.empty(config.vocab_size, config.hidden_size), config.initializer_range)
        self.embed_tokens = nn.Embedding.from_pretrained(embeddings, freeze=False)
        self.prelude = nn.ModuleList(variant.block(config) for _ in range(self.layout.prelude))
        self.core = nn.ModuleList(variant.block(config) for _ in range(self.layout.core))
        self.coda = nn.ModuleList(variant.block(config) for _ in range(self.layout.coda))
        self.norm, self.lm_head = variant.build_final_norm(config), variant.build_head(config)
        if type(self.lm_head).forward is not Head.forward:
            raise ModelError("build_head: training never calls a head's forward, so a head may define only `scales`")
        self.tie_head()

        by_layer = [variant.attention_of(config, layer) for layer in range(self.layout.physical_depth)]
        self.attention_kinds = list({repr(kind): kind for kind in by_layer}.values())
        self._rates = [frequencies(config.head_dim, *kind[1:]) for kind in self.attention_kinds]
        indices = map(self.attention_kinds.index, by_layer)
        self._kind_of_layer = {part: [next(indices) for _ in getattr(self, part)] for part in get_args(Part)}

        # Adapters come last, so that one seed gives every arm the same trunk.
        self.variant = variant(config)
        self.initial = self.variant.initial(config)
        self.history = (history := config.part("history")) and history(config)
        self.time = self.variant.time(config)
        for name, extension in config.extension_parts().items():
            if hasattr(self, name):
                raise ModelError(f"model.{name}: is also the name of a part of the model; register another")
            self.add_module(name, extension(config))
            getattr(self, name).attach(self)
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
        return self.start(self.embed_tokens(input_ids), loops, context)

    def start(
        self, embeddings: Tensor, loops: int | Sequence[int] | None = None, context: Context | None = None
    ) -> LoopState:
        """`embed`, from the rows of the embedding table, [batch, length, width]."""
        path = check_path(self.layout.loops if loops is None else loops)
        context = context or Context()
        positions = context.positions
        if positions is None:
            positions = torch.arange(embeddings.shape[1], device=embeddings.device)[None]

        x = self.variant.scale_embedding(at_least_fp32(embeddings))
        state = LoopState(x, x, (), 0, path, self._attention_inputs(positions, context), context)
        anchor = self._run("prelude", x, state)
        noise = Noise(self._noise_keys(x, context), positions, self.config.hidden_size)
        hidden = self.variant.first_state(self.config, anchor, noise, self.training)
        anchor = hidden if self.config.noise_in_injection else anchor
        hidden = hidden if self.initial is None else self.initial.first_state(hidden, noise)
        return self._with_first_carries(replace(state, hidden=hidden, anchor=anchor, depth=len(self.prelude)))

    def _with_first_carries(self, state: LoopState) -> LoopState:
        carries = {name: part.first_carry(self._seen_by(name, state, {})) for name, part in self._loop_parts.items()}
        return replace(state, carries=carries)

    def step(self, state: LoopState) -> LoopState:
        """One loop."""
        hidden, carries, depth = call(
            self._next_state, state.hidden, state, recompute=self.recompute == "loop", place=f"loop{state.loop + 1}"
        )
        keeps_history = self.history is not None and state.loop > 0
        earlier = (state.hidden, *state.earlier)[: self.config.history_window] if keeps_history else ()
        return replace(state, hidden=hidden, earlier=earlier, loop=state.loop + 1, depth=depth, carries=carries)

    def read_out(self, state: LoopState) -> Tensor:
        """The coda and the final norm. `lm_head` turns the result into logits."""
        hidden = state.hidden
        for name, part in reversed(self._loop_parts.items()):
            hidden = part.coda_input(hidden, self._seen_by(name, state, state.carries))
        if self.norms_each_loop and state.loop and not self.coda and hidden is state.hidden:
            return hidden
        hidden = self.norm(hidden) if self.variant.norm_before_coda else hidden
        return self.norm(self._run("coda", hidden, state))

    def unroll(self, state: LoopState, until: int | None = None, watch: Watch | None = None) -> LoopState:
        """Step until `until` loops are done; by default, all that were planned. `watch` sees each new state."""
        for _ in range(state.loop, len(state.path) if until is None else until):
            state = self.step(state)
            if watch:
                watch(state)
        return state

    def sweep(
        self, input_ids: Tensor, loop_counts: Iterable[int], context: Context | None = None, watch: Watch | None = None
    ) -> Iterator[LoopState]:
        """The last state at each loop count, in rising order, from one unrolling where the model allows it."""
        counts = sorted({check_loops(count) for count in loop_counts})
        if not counts:
            return
        state = self.embed(input_ids, counts[-1], context)
        for count in counts:
            if self.is_time_conditioned:
                yield self.unroll(self._with_first_carries(replace(state, path=(1,) * count)), watch=watch)
            else:
                state = self.unroll(state, count, watch)
                yield state

    @property
    def is_time_conditioned(self) -> bool:
        """Whether loops depend on the planned count, so that the states at r loops are no prefix of those at r + 1."""
        return self.time is not None or any(part.is_time_conditioned for part in self._loop_parts.values())

    @property
    def norms_each_loop(self) -> bool:
        return self.config.loop_norm or self.variant.norm_after_loop

    @property
    def _loop_parts(self) -> dict[str, LoopPart]:
        """From the innermost out."""
        return {name: getattr(self, name) for name in ("variant", *self.config.extensions)}

    @property
    def adapters(self) -> list[Scheme]:
        schemes = (self.initial, self.history, self.time)
        return [*self._loop_parts.values(), *(scheme for scheme in schemes if scheme is not None)]

    def window_of(self, part: Part, layer: int) -> int | None:
        return self.attention_kinds[self._kind_of_layer[part][layer]].window

    @property
    def blocks(self) -> list[nn.Module]:
        return [*self.prelude, *self.core, *self.coda]

    def head_matrix(self) -> Tensor:
        """What turns a read-out into logits."""
        scales = self.lm_head.scales() if isinstance(self.lm_head, Head) else None
        return self.lm_head.weight if scales is None else self.lm_head.weight * scales[:, None]

    def tie_head(self) -> None:
        if self.config.tie_word_embeddings:
            self.lm_head.weight = self.embed_tokens.weight

    def save(
        self,
        folder: str | PathLike[str],
        tokenizer: str | PathLike[str] | None = None,
        eos_token: str | None = None,
        lineage: dict[str, Any] | None = None,
        vocabulary: dict[str, Any] | None = None,
    ) -> None:
        """Write a model folder. Evaluation and generation need its `tokenizer` (a tokenizer.json) and `eos_token`."""
        weights = dict(self.named_parameters())
        probe = probe_of(self.config, weights)
        write_model(folder, self.config, weights, tokenizer, eos_token, lineage, probe, vocabulary)

    def gates(self, state: LoopState) -> Gates:
        """The next loop's time gates, with `residual_scale` in each core layer's."""
        with torch.autocast(state.hidden.device.type, enabled=False):
            gates = Gates() if self.time is None else self.time(*state.clock)
        if (scale := self.config.branch_scale) == 1:
            return gates
        plain = torch.full((2, 1), scale, device=state.hidden.device)
        blocks = gates.blocks or [Modulation()] * self.layout.core
        return Gates(
            gates.loop, [each._replace(gate=plain if each.gate is None else scale * each.gate) for each in blocks]
        )

    def _next_state(self, hidden: Tensor, state: LoopState) -> tuple[Tensor, dict[str, Any], int]:
        """The next hidden state, the carries, and the blocks executed so far."""
        gates, x, carries = self.gates(state), self._inject(hidden, state), dict(state.carries)
        executed: list[int] = []

        def core(x: Tensor, layers: Sequence[int] | None = None) -> Tensor:
            return self._run("core", x, state, gates.blocks, layers, executed)

        def around(inner: Core, name: str) -> Core:
            def looped(x: Tensor, layers: Sequence[int] | None = None) -> Tensor:
                def chosen(x: Tensor, *own: Any, **keys: Any) -> Tensor:
                    if own or keys:
                        raise ModelError(f"model.{name}: chooses the core's layers, and so does an extension around it")
                    return inner(x, layers)

                y = getattr(self, name).loop(
                    x, self._seen_by(name, state, carries), inner if layers is None else chosen
                )
                if isinstance(y, tuple):
                    y, carries[name] = y
                return at_least_fp32(y)

            return looped

        y = reduce(around, self._loop_parts, core)(x)
        if gates.loop is not None:
            y = torch.lerp(hidden if self.config.loop_gate_base == "state" else x, y, gates.loop)
        return self.norm(y) if self.norms_each_loop else y, carries, state.depth + len(executed)

    def _seen_by(self, name: str, state: LoopState, carries: Mapping[str, Any]) -> LoopState:
        # A sweep shares one unrolling among loop counts, so only a time-conditioned part may see the path.
        path = state.path if getattr(self, name).is_time_conditioned else ()
        return replace(state, path=path, carries=carries, owner=name)

    def _inject(self, hidden: Tensor, state: LoopState) -> Tensor:
        def apply(scheme: Scheme, *arguments: Any) -> Tensor:
            if scheme.mixed_precision and self.training:
                return scheme(*arguments)
            with torch.autocast(hidden.device.type, enabled=False):
                return scheme(*arguments)

        def with_initial(x: Tensor) -> Tensor:
            return x if self.initial is None else apply(self.initial, x, state.anchor)

        def with_history(x: Tensor) -> Tensor:
            return apply(self.history, x, hidden, state.earlier) if state.earlier else x

        if self.config.injection_order == "history_first":
            return with_initial(with_history(hidden))
        return with_history(with_initial(hidden))

    def _run(
        self,
        part: Part,
        x: Tensor,
        state: LoopState,
        modulations: Sequence[Modulation] | None = None,
        layers: Sequence[int] | None = None,
        executed: list[int] | None = None,
    ) -> Tensor:
        """Run a part's `layers`, by default all. `executed` has those that this loop has run, and gains these."""
        context, blocks, executed = state.context, getattr(self, part), [] if executed is None else executed
        layers = range(len(blocks)) if layers is None else [range(len(blocks))[layer] for layer in layers]
        modulations = modulations or [Modulation()] * len(blocks)
        if context.stand_in is not None and layers:
            executed += layers
            inputs = state.attention[part][0]._replace(mask=context.mask, loop=state.loop)
            return context.stand_in(part, x, inputs, [(layer, modulations[layer]) for layer in layers])
        for layer in layers:
            site = Site(part, layer, state.loop, state.depth + len(executed), executed.count(layer))
            executed.append(layer)
            remember = None if context.cache is None else partial(context.cache.update, site)
            mask = context.mask if context.kernel_at is None else context.kernel_at(site)
            inputs = state.attention[part][layer]._replace(
                mask=mask, remember=remember, loop=state.loop, carry=state.carry
            )
            run = partial(blocks[layer], inputs=inputs, modulation=modulations[layer])
            if context.tap is None:
                x = call(run, x, recompute=self.recomputes_blocks(part), place="" if part == "core" else part)
            else:
                x = context.tap(site, x, run)
        return x

    def _attention_inputs(self, positions: Tensor, context: Context) -> dict[Part, list[AttentionInputs]]:
        """Each layer's rotation and window. Layers that are alike share them."""
        keys = positions if context.places is None and context.cache is None else context.places
        queries = positions if keys is None else keys[:, -positions.shape[1] :]
        kinds = [
            AttentionInputs(
                *rotation(rates, kind.rope_scaling, positions),
                mask=None,
                remember=None,
                window=None if kind.window is None else Window(kind.window, queries, keys),
            )
            for kind, rates in zip(self.attention_kinds, self._rates, strict=True)
        ]
        return {part: [kinds[index] for index in indices] for part, indices in self._kind_of_layer.items()}

    def recomputes_blocks(self, part: Part) -> bool:
        return self.recompute == "block" or (self.recompute == "loop" and part != "core")

    def _noise_keys(self, x: Tensor, context: Context) -> Tensor:
        if context.noise_keys is not None:
            return context.noise_keys
        if self.training:
            return torch.randint(2**62, x.shape[:1], device=x.device)
        return torch.full(x.shape[:1], self.config.noise_seed, device=x.device)


def assemble(
    config: ModelConfig, weights: Mapping[str, Tensor], source: object = "weights", copy: bool = True
) -> LoopedLM:
    """An fp32 model made of `weights`, without the cost of drawing random ones first."""
    with torch.device("meta"):
        model = LoopedLM(config)
    expected = {name: list(parameter.shape) for name, parameter in model.named_parameters()}
    found = {name: list(tensor.shape) for name, tensor in weights.items()}
    for name in sorted(expected.keys() | found.keys()):
        if expected.get(name) != found.get(name):
            wanted, held = expected.get(name, "no such tensor"), found.get(name, "missing")
            raise ModelError(f"{source}: {name} is {held}, but the config calls for {wanted}")
    # A copy is aligned in memory, unlike a mapped file, and alignment changes the last bits of a product.
    copies = {name: tensor.detach().to("cpu", torch.float32, copy=copy) for name, tensor in weights.items()}
    model.load_state_dict(copies, strict=False, assign=True)
    model.tie_head()
    if buffers := [name for name, _ in model.named_buffers()]:
        raise ModelError(f"{buffers[0]}: a model stores only parameters; compute this buffer in forward instead")
    return model


def probe_of(config: ModelConfig, weights: Mapping[str, Tensor]) -> Probe:
    return take_probe(assemble(config, weights, copy=False).eval())


def check_probe(model: LoopedLM, folder: ModelFolder, allow_changed_code: bool) -> None:
    """Stop if `model`, fresh from `folder`, does not compute what it did when it was saved."""
    probe = folder.checks.get("probe")
    if change := probe and find_change(model, probe):
        loops, model.changed_code = change
        if not allow_changed_code:
            raise ChangedCode(
                f"{folder.path}: at {loops} loops this model no longer computes what it did when it was saved, so "
                "Looped's code, a library that a plugin calls, or config.json has changed; undo that, or go on with "
                "--allow-changed-code (in training run.allow_changed_code=true, in Python allow_changed_code=True)"
            )


def load_model(
    folder: str | PathLike[str],
    device: str | torch.device = "cpu",
    trust_code: bool = False,
    allow_changed_code: bool = False,
) -> LoopedLM:
    """The model in `folder`, in fp32 and in evaluation mode. `trust_code` lets the plugins that it carries run."""
    opened = ModelFolder.open(folder)
    opened.load_plugins(trust_code)
    # Rebuild the config, so that the plugins, which are loaded now, check it.
    model = assemble(replace(opened.config), opened.read_weights(), opened.weights).eval()
    check_probe(model, opened, allow_changed_code)
    return model.to(device)
