"""The choices that set one kind of looped model apart from another. The defaults are the paper's."""

import math
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .block import (
    ATTENTION,
    FEED_FORWARD,
    AttentionInputs,
    Block,
    Head,
    LayerAttention,
    Linear,
    Modulation,
    RMSNorm,
    at_least_fp32,
)
from .conditioning import Gates, InitialScheme, Scheme, TimeScheme
from .config import ModelConfig
from .constants import constant
from .errors import ModelError
from .registry import EXTENSIONS, VARIANTS
from .state import TRUNCATION, Core, LoopState, Noise


class LoopPart(Scheme):
    """What a variant and an extension share: they shape each loop, and may carry a state of their own through them."""

    is_time_conditioned = False  # `loop` depends on how many loops are planned

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        """Refuse the settings that this part cannot honour."""

    def first_carry(self, state: LoopState) -> Any:
        """The part's own state before the first loop: tensors of any shape, alone or in tuples."""
        return None

    def loop(self, x: Tensor, state: LoopState, core: Core) -> Tensor | tuple[Tensor, Any]:
        """One loop, from the core's input to the next `state.hidden` and, if it changes, the next `state.carry`."""
        return core(x)

    def coda_input(self, hidden: Tensor, state: LoopState) -> Tensor:
        """How the state is read out."""
        return hidden


class Extension(LoopPart):
    """An idea that adds to any variant. Its name is its key under `model`, and the prefix of its parameters."""

    @classmethod
    def settle(cls, key: str, value: Any) -> Any:
        """The key's value, checked and with its defaults filled in. None if it turns the extension off."""
        return value

    def attach(self, model: Any) -> None:
        """Change the model's blocks."""


@VARIANTS.add("standard")
class Variant(LoopPart):
    """The standard looped model. A variant's own parameters, if it has any, are stored as `variant.*`."""

    block: ClassVar[type[Block]] = Block
    defaults: ClassVar[dict[str, Any]] = {}  # these override the family's defaults
    fixed_keys: ClassVar[tuple[str, ...]] = ()  # its weights mean something else if one of these changes
    norm_before_coda = False
    norm_after_loop = False  # as `model.loop_norm`
    trains_short_path = False  # each step also draws a path of fewer, uneven loops

    @classmethod
    def attention_of(cls, config: ModelConfig, layer: int) -> LayerAttention:
        """What attention sees in this physical layer, counted from the prelude's first."""
        if config.is_sliding(layer) and not config.sliding_window:
            raise ModelError("model.layer_types: has sliding layers, so set model.sliding_window")
        window = config.sliding_window if config.is_sliding(layer) else None
        return LayerAttention(window, config.rope_theta, config.rope_scaling)

    @classmethod
    def build_final_norm(cls, config: ModelConfig) -> nn.Module:
        return RMSNorm(config.hidden_size, config.rms_norm_eps)

    @classmethod
    def build_head(cls, config: ModelConfig) -> Head:
        return Head(config)

    def initial(self, config: ModelConfig) -> InitialScheme | None:
        return (scheme := config.part("initial")) and scheme(config)

    def time(self, config: ModelConfig) -> TimeScheme | None:
        return (scheme := config.part("time")) and scheme(config)

    def exit_logit(self, hidden: Tensor) -> Tensor | None:
        """For each token of a read-out, the log-odds of stopping there. None if the variant has no exit gate."""
        return None

    def initialise(self, model: nn.Module, config: ModelConfig) -> None:
        """Replace the usual starting weights."""

    def scale_embedding(self, embedded: Tensor) -> Tensor:
        return embedded

    def first_state(self, config: ModelConfig, anchor: Tensor, noise: Noise, training: bool) -> Tensor:
        if config.state_noise and (training or config.noise_at_inference):
            return anchor + config.state_noise * noise.normal()
        return anchor


VARIANTS.base, EXTENSIONS.base = Variant, Extension


def refuse_conditioning(config: ModelConfig, beside: str | None = None, **others: object) -> None:
    plain = {"initial": "none", "history": "none", "time": "none", "state_noise": 0, "noise_in_injection": False}
    for key, value in (plain | others).items():
        if getattr(config, key) != value:
            other = beside or f"model.variant {config.variant}"
            raise ModelError(f"model.{key}: cannot be combined with {other}; remove one of them")


class SandwichBlock(Block):
    qk_bias = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.attention_output_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp_output_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, x: Tensor, inputs: AttentionInputs, modulation: Modulation) -> Tensor:
        x = self.attention_output_layernorm(x + self.self_attn(self.input_layernorm(x), inputs))
        return self.mlp_output_layernorm(x + self.mlp(self.post_attention_layernorm(x)))


class ConcatInitial(InitialScheme):
    """A·[s; e]."""

    mixed_precision = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.weight = nn.Parameter(torch.empty(config.hidden_size, 2 * config.hidden_size))

    def forward(self, hidden: Tensor, anchor: Tensor) -> Tensor:
        return F.linear(torch.cat((hidden, anchor), dim=-1), self.weight.to(hidden.dtype)).to(hidden.dtype)


def _sigma(config: ModelConfig) -> float:
    return math.sqrt(2 / (5 * config.hidden_size))


@VARIANTS.add("huginn")
class Huginn(Variant):
    """Geiping et al.: a random first state, the input injected at every loop, and norms around each branch."""

    block = SandwichBlock
    defaults: ClassVar[dict[str, Any]] = {"tie_word_embeddings": True, "rope_theta": 50_000.0, "rope_scaling": None}
    norm_before_coda = True

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        refuse_conditioning(config, residual_scale=1, loop_norm=False)

    def initial(self, config: ModelConfig) -> InitialScheme:
        return ConcatInitial(config)

    def initialise(self, model: nn.Module, config: ModelConfig) -> None:
        for name, parameter in model.named_parameters():
            if parameter.ndim == 2 and not parameter.is_meta:
                std = _sigma(config)
                if name.endswith(("o_proj.weight", "down_proj.weight")):
                    std /= math.sqrt(2 * config.shape.executed_depth())
                nn.init.trunc_normal_(parameter, std=std, a=-TRUNCATION * std, b=TRUNCATION * std)

    def scale_embedding(self, embedded: Tensor) -> Tensor:
        return embedded * math.sqrt(embedded.shape[-1])

    def first_state(self, config: ModelConfig, anchor: Tensor, noise: Noise, training: bool) -> Tensor:
        return math.sqrt(config.hidden_size) * _sigma(config) * noise.normal(truncated=True).to(anchor.dtype)


_FREQUENCIES = 128
_RATES = tuple(10_000 ** -(index / _FREQUENCIES) for index in range(_FREQUENCIES))


class UnweightedNormBlock(Block):
    weighted_norms = False


class ScalarEmbedding(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.input = Linear(2 * _FREQUENCIES, config.hidden_size, config.initializer_range, bias=True)
        self.output = Linear(config.hidden_size, config.hidden_size, config.initializer_range, bias=True)

    def forward(self, value: float) -> Tensor:
        angles = value * constant(_RATES, torch.float64, self.input.weight.device)
        features = torch.cat((angles.cos(), angles.sin()))
        return self.output(F.silu(self.input(features)))


class LoopFormerTime(TimeScheme):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.embed_time = ScalarEmbedding(config)
        self.embed_step = ScalarEmbedding(config)
        self.maps = nn.ModuleList(Linear(width, 4 * width, std=0, bias=True) for _ in range(config.shape.core))

    def forward(self, t: float, delta: float) -> Gates:
        condition = F.silu(self.embed_time(t) + self.embed_step(delta))
        return Gates(
            blocks=[Modulation(*at_least_fp32(block_map(condition)).view(2, 2, -1)) for block_map in self.maps]
        )

    def hidden_matrices(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.maps.parameters() if parameter.ndim == 2]


@VARIANTS.add("loopformer")
class LoopFormer(Variant):
    """Jeddi et al.: every block is gated by embeddings of the time and the step size."""

    block = UnweightedNormBlock
    trains_short_path = True

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        refuse_conditioning(config)
        if config.shape.prelude or config.shape.coda:
            raise ModelError("model.layout: model.variant loopformer has no prelude or coda; write sxK, such as 3x4")

    def time(self, config: ModelConfig) -> TimeScheme:
        return LoopFormerTime(config)


class BranchNormBlock(Block):
    """x + N₂(Attn(N₁x)), then x + N₄(MLP(N₃x))."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.input_layernorm_2 = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm_2 = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, x: Tensor, inputs: AttentionInputs, modulation: Modulation) -> Tensor:
        update = self.self_attn(modulation.scaled(self.input_layernorm(x), ATTENTION), inputs)
        x = x + modulation.gated(self.input_layernorm_2(update), ATTENTION)
        update = self.mlp(modulation.scaled(self.post_attention_layernorm(x), FEED_FORWARD))
        return x + modulation.gated(self.post_attention_layernorm_2(update), FEED_FORWARD)


@VARIANTS.add("ouro")
class Ouro(Variant):
    """Zhu et al.: a norm on each branch's output and after each loop, and a learned gate for exiting early."""

    block = BranchNormBlock
    norm_after_loop = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.exit_gate = Linear(config.hidden_size, 1, config.initializer_range, bias=True)

    def exit_logit(self, hidden: Tensor) -> Tensor:
        gate = self.exit_gate  # applied as a sum, which autocast leaves in fp32
        return (hidden * gate.weight[0]).sum(-1) + gate.bias

    def hidden_matrices(self) -> list[nn.Parameter]:
        return []


def exit_distribution(logits: Tensor) -> Tensor:
    """ln p_t from the exit logits of loops 1 to T, both [T, ...]. The last loop takes all that is left."""
    none = torch.zeros_like(logits[:1])
    stayed = torch.cat((none, F.logsigmoid(-logits[:-1]).cumsum(0)))
    return stayed + torch.cat((F.logsigmoid(logits[:-1]), none))


def exit_loop(logits: Tensor, threshold: float) -> Tensor:
    """The first t at which p_1 + ... + p_t reaches `threshold`, or else T, from the exit logits [T, ...]."""
    # Use the probability of not having exited: a sum of probabilities would round up to a threshold of 1.
    stayed = F.logsigmoid(-logits[:-1].float()).cumsum(0)
    return 1 + (stayed > (math.log1p(-threshold) if threshold < 1 else -math.inf)).sum(0)
