"""A looped language model for transformers. The model itself is in the files that this one imports."""

from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.utils import is_peft_available

from pipeline.convert.looped_serving import (
    VLLM,
    ExecutedAttention,
    Kernels,
    avoid_compiling_on_a_cpu,
    keep_from_vllm,
    refuse_quantization,
)
from pipeline.model.block import Head, exact_logits
from pipeline.model.config import FULL, SLIDING, ModelConfig
from pipeline.model.layout import Layout, check_loops
from pipeline.model.looped_lm import LoopedLM
from pipeline.model.state import Context, Site

_ADAPTERS = ("variant", "initial", "history", "time")
_OWN_ATTENTION = (None, "sdpa", "eager")  # any other goes through transformers' interface
# transformers' name for the cache, which changed after the versions that vLLM needs.
_CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"


class LoopedConfig(PreTrainedConfig):
    """`loops` is how often the core runs; change it freely. `looped` is the model as it was trained."""

    model_type = "looped"
    keys_to_ignore_at_inference: ClassVar[list[str]] = [_CACHE]

    loops: int = 1
    looped: dict[str, Any] | None = None
    passes: list[list[int]] | None = None  # the core layers that each loop runs, unless that is each of them once
    windows: list[int | None] | None = None  # of each physical layer, if any has one
    unservable: str | None = None  # why an engine such as vLLM would compute something else
    use_cache: bool = True

    @property
    def executed_windows(self) -> list[int | None]:
        """The window of each executed block."""
        if not self.looped:
            return []
        layout = Layout.parse(self.looped["layout"]).with_passes(self.passes or ())
        return [
            self.windows[layer] if self.windows else None for layer in layout.executed_layers(check_loops(self.loops))
        ]

    @property
    def num_hidden_layers(self) -> int:
        return len(self.executed_windows)

    @property
    def layer_types(self) -> list[str]:
        return [SLIDING if window else FULL for window in self.executed_windows]


class _CacheByDepth:
    def __init__(self, cache: DynamicCache) -> None:
        if not isinstance(cache, DynamicCache):
            raise ValueError(f"a looped model takes a DynamicCache, not a {type(cache).__name__}")
        self.cache, self.is_new = cache, not cache.get_seq_length()
        if self.is_new:
            cache.layers.clear()  # a layer is added for each block as it runs

    def update(self, site: Site, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if self.is_new:
            self.cache.layers.append(DynamicLayer())
        self.check(site.depth < len(self.cache.layers))
        return self.cache.update(keys, values, site.depth)

    @staticmethod
    def check(fits: bool) -> None:
        if not fits:
            raise ValueError("this cache was filled at another loop count; start a new one")


class LoopedPreTrainedModel(PreTrainedModel):
    config_class = LoopedConfig
    base_model_prefix = "model"
    _no_split_modules: ClassVar[list[str]] = ["LoopedLM"]
    _supports_sdpa = _supports_attention_backend = supports_gradient_checkpointing = True


class LoopedModel(LoopedPreTrainedModel):
    """The backbone: Looped's own model, without its head."""

    def __init__(self, config: LoopedConfig) -> None:
        super().__init__(config)
        if config.unservable and config._attn_implementation not in _OWN_ATTENTION:
            raise ValueError(f"this looped model runs only with its own attention, as {config.unservable}")
        self.looped = LoopedLM(_model_config(config))
        del self.looped.lm_head
        self.build_layers()
        if config._attn_implementation == VLLM:
            keep_from_vllm(self.looped)
            avoid_compiling_on_a_cpu(type(self))
        # bf16 would round a gate of 1.003 to 1.
        self._keep_in_fp32_modules_strict = [f"looped.{part}" for part in (*_ADAPTERS, *self.looped.config.extensions)]
        self.gradient_checkpointing = False
        self.post_init()

    def build_layers(self) -> None:
        """What another attention function is called with, at the config's loop count."""
        windows = enumerate(self.config.executed_windows)
        self.layers = nn.ModuleList(ExecutedAttention(self.config, depth, window) for depth, window in windows)
        self._built_for = self.config.loops

    def train(self, mode: bool = True) -> Any:
        """The first state stays that of inference, so that a policy, its reference and its sampler all agree."""
        super().train(mode)
        self.looped.training = False
        return self

    def get_input_embeddings(self) -> nn.Module:
        return self.looped.embed_tokens

    def set_input_embeddings(self, embeddings: nn.Embedding) -> None:
        self.looped.embed_tokens = embeddings

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: DynamicCache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        loops: int | None = None,
        past_key_values: DynamicCache | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast | tuple[Any, ...]:
        config, model = self.config, self.looped
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("give either input_ids or inputs_embeds")
        if _option(config, kwargs, "output_attentions"):
            raise ValueError("a looped model does not support output_attentions")
        embeddings = model.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        loops = check_loops(config.loops if loops is None else loops)

        recomputes = self.gradient_checkpointing and self.training and torch.is_grad_enabled()
        cache = past_key_values if cache is None else cache
        if recomputes and cache is not None:
            raise ValueError("a cache cannot be used with gradient checkpointing, which would fill it twice")
        use_cache = config.use_cache and not self.training if use_cache is None else use_cache
        if cache is None and use_cache and not recomputes:
            cache = DynamicCache()
        slots = None if cache is None else _CacheByDepth(cache)
        seen = 0 if cache is None else cache.get_seq_length()
        is_own = config._attn_implementation in _OWN_ATTENTION
        # As in stock models, an attention function gets masks only if it has registered for them.
        needs_masks = is_own or config._attn_implementation in ALL_MASK_ATTENTION_FUNCTIONS
        context = _context(embeddings, attention_mask, position_ids, seen, finds_examples=needs_masks)
        kernels = None if is_own else self._kernels(loops, context, needs_masks)
        states = [embeddings] if _option(config, kwargs, "output_hidden_states") else None

        def run_block(site: Site, x: Tensor, block: Callable[[Tensor], Tensor]) -> Tensor:
            # Unlike `LoopedLM.recompute`, this preserves the RNG state, for the dropout in a LoRA adapter.
            x = checkpoint(block, x, use_reentrant=False) if recomputes else block(x)
            if states is not None:
                states.append(x.to(embeddings.dtype))
            return x

        context = replace(context, cache=slots, tap=run_block, kernel_at=None if kernels is None else kernels.at)
        state = model.unroll(model.start(embeddings, loops, context))
        if slots is not None and not slots.is_new:
            slots.check(state.depth + len(model.coda) == len(slots.cache.layers))
        hidden = model.read_out(state).to(embeddings.dtype)
        if kernels is not None:
            kernels.check()
        # As in stock models, the last state is the one after the final norm.
        all_states = None if states is None else (*states[:-1], hidden)
        if not _option(config, kwargs, "return_dict"):
            return tuple(each for each in (hidden, cache, all_states) if each is not None)
        return BaseModelOutputWithPast(last_hidden_state=hidden, hidden_states=all_states, **{_CACHE: cache})

    def _kernels(self, loops: int, context: Context, needs_masks: bool) -> Kernels:
        if loops != self._built_for:
            raise ValueError(f"with this attention, the loop count stays {self._built_for}, as it was at loading")
        if self.config._attn_implementation == VLLM:
            refuse_quantization(self.looped.blocks)
        return Kernels(self.layers, context, needs_masks)


class LoopedForCausalLM(LoopedPreTrainedModel, GenerationMixin):
    _tied_weights_keys: ClassVar[dict[str, str]] = {"lm_head.weight": "model.looped.embed_tokens.weight"}

    def __init__(self, config: LoopedConfig) -> None:
        super().__init__(config)
        self.model = LoopedModel(config)
        # A plain head: trainers and engines read its weight without calling it, so any scales are folded into that.
        self.lm_head = Head(replace(_model_config(config), tie_word_embeddings=config.tie_word_embeddings))
        if is_peft_available():  # give a LoraConfig the default targets that it has for Llama
            defaults = import_module("peft.utils").TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
            defaults.setdefault(config.model_type, defaults["llama"])
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: DynamicCache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        loops: int | None = None,
        past_key_values: DynamicCache | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast | tuple[Any, ...]:
        given = (input_ids, attention_mask, position_ids, cache, inputs_embeds, use_cache, loops, past_key_values)
        found = self.model(*given, **kwargs | {"return_dict": True})
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        head, hidden = self.lm_head, found.last_hidden_state[:, kept]
        # Resizing makes the head a plain nn.Linear, which would round the logits.
        logits = exact_logits(hidden, head.weight) if type(head) is nn.Linear else head(hidden)
        loss = None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=logits.shape[-1], **kwargs)
        others = {"hidden_states": found.hidden_states, _CACHE: getattr(found, _CACHE)}
        output = CausalLMOutputWithPast(loss=loss, logits=logits, **others)
        return output if _option(self.config, kwargs, "return_dict") else output.to_tuple()


def _model_config(config: LoopedConfig) -> ModelConfig:
    """`resize_token_embeddings` changes the outer size."""
    return ModelConfig(**(config.looped or {}) | {"vocab_size": config.vocab_size})


def _option(config: LoopedConfig, given: dict[str, Any], name: str) -> bool:
    return getattr(config, name) if given.get(name) is None else given[name]


def _context(x: Tensor, mask: Tensor | None, position_ids: Tensor | None, seen: int, finds_examples: bool) -> Context:
    """An engine lays all its requests in one row and keeps them apart itself, so for it nothing `finds_examples`."""
    batch, length = x.shape[:2]
    if mask is not None and mask.ndim != 4:
        if mask.shape != (batch, seen + length):
            raise ValueError(f"attention_mask must be [batch, cached + new tokens] or 4-D, not {list(mask.shape)}")
        context = Context.padded(mask, length)
        return context if position_ids is None else replace(context, positions=position_ids)
    places = torch.arange(seen + length, device=x.device)[None]
    if mask is not None:  # as in stock models: true where a token may attend, or floats to add to the scores
        mask = mask.to(x.dtype) if mask.is_floating_point() else mask.bool()
    elif position_ids is not None and finds_examples and not seen:
        # As in stock models, a jump in the positions starts another example, which attends to no earlier one.
        examples = (position_ids.diff(prepend=position_ids[:, :1] - 1) != 1).cumsum(1)
        mask = (examples[:, :, None] == examples[:, None]).tril()[:, None] if examples.any() else None
    return Context(places[:, seen:] if position_ids is None else position_ids, mask, places=places)
