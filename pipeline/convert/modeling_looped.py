"""A looped language model for transformers. The model itself is in the files that this one imports."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

from pipeline.model.block import exact_logits
from pipeline.model.config import ModelConfig
from pipeline.model.layout import Layout, check_loops
from pipeline.model.looped_lm import LoopedLM
from pipeline.model.state import Context, Site

_ADAPTERS = ("variant", "initial", "history", "time")


class LoopedConfig(PreTrainedConfig):
    """`loops` is how often the core runs; change it freely. `looped` is the model as it was trained."""

    model_type = "looped"
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["cache"]

    loops: int = 1
    looped: dict[str, Any] | None = None
    use_cache: bool = True

    @property
    def num_hidden_layers(self) -> int:
        """The number of executed blocks, where each loop runs the core once."""
        return Layout.parse(self.looped["layout"]).executed_depth(check_loops(self.loops)) if self.looped else 0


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


class LoopedForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = LoopedConfig
    _tied_weights_keys: ClassVar[dict[str, str]] = {"looped.lm_head.weight": "looped.embed_tokens.weight"}
    # bf16 would round a gate of 1.003 to 1.
    _keep_in_fp32_modules_strict: ClassVar[list[str]] = [f"looped.{part}" for part in _ADAPTERS]
    _no_split_modules: ClassVar[list[str]] = ["LoopedLM"]
    _supports_sdpa = supports_gradient_checkpointing = True

    def __init__(self, config: LoopedConfig) -> None:
        super().__init__(config)
        check_loops(config.loops)
        # `resize_token_embeddings` changes the outer value.
        self.looped = LoopedLM(ModelConfig(**(config.looped or {}) | {"vocab_size": config.vocab_size}))
        extensions = [f"looped.{name}" for name in self.looped.config.extensions]
        self._keep_in_fp32_modules_strict = [*self._keep_in_fp32_modules_strict, *extensions]  # type: ignore[misc]
        self.gradient_checkpointing = False
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.looped.embed_tokens

    def set_input_embeddings(self, embeddings: nn.Embedding) -> None:
        self.looped.embed_tokens = embeddings

    def get_output_embeddings(self) -> nn.Module:
        return self.looped.lm_head

    def set_output_embeddings(self, head: Any) -> None:
        if head is not self.looped.lm_head and getattr(self.looped.lm_head, "scales", lambda: None)() is not None:
            raise ValueError("this model's head has a scale for each token, so it cannot be resized or replaced")
        self.looped.lm_head = head

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: DynamicCache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        loops: int | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast | tuple[Any, ...]:
        if input_ids is None or kwargs.get("inputs_embeds") is not None:
            raise ValueError("a looped model takes input_ids, and does not support inputs_embeds")
        for name in ("output_attentions", "output_hidden_states"):
            if kwargs.get(name) or getattr(self.config, name):
                raise ValueError(f"a looped model does not support {name}")
        loops = check_loops(self.config.loops if loops is None else loops)
        cache = kwargs.pop("past_key_values", None) if cache is None else cache
        if use_cache is None:
            use_cache = self.config.use_cache and not self.training
        recomputes = self.gradient_checkpointing and self.training and torch.is_grad_enabled()
        if recomputes and cache is not None:
            raise ValueError("a cache cannot be used with gradient checkpointing, which would fill it twice")
        if cache is None and use_cache and not recomputes:
            cache = DynamicCache()
        slots = None if cache is None else _CacheByDepth(cache)
        context = _context(input_ids, attention_mask, position_ids, 0 if cache is None else cache.get_seq_length())
        context = replace(context, cache=slots, tap=_recompute if recomputes else None)

        state = self.looped.unroll(self.looped.embed(input_ids, loops, context))
        if slots is not None and not slots.is_new:
            slots.check(state.depth + len(self.looped.coda) == len(slots.cache.layers))
        hidden = self.looped.read_out(state)
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        head = self.looped.lm_head  # resizing makes the head a plain nn.Linear, which would round the logits
        logits = exact_logits(hidden[:, kept], head.weight) if type(head) is nn.Linear else head(hidden[:, kept])
        loss = None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=logits.shape[-1], **kwargs)
        output = CausalLMOutputWithPast(loss=loss, logits=logits, cache=cache)
        as_dict = self.config.return_dict if kwargs.get("return_dict") is None else kwargs["return_dict"]
        return output if as_dict else output.to_tuple()


def _context(input_ids: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None, seen: int) -> Context:
    batch, length = input_ids.shape
    if attention_mask is not None:
        if attention_mask.shape != (batch, seen + length):
            raise ValueError(f"attention_mask must be [batch, cached + new tokens], not {list(attention_mask.shape)}")
        context = Context.padded(attention_mask, length)
        return context if position_ids is None else replace(context, positions=position_ids)
    if position_ids is None:
        return Context(positions=torch.arange(seen, seen + length, device=input_ids.device)[None])
    # As in stock models, a jump in the positions starts another example, which attends to no earlier one.
    examples = (position_ids.diff(prepend=position_ids[:, :1] - 1) != 1).cumsum(1)
    places = torch.arange(seen + length, device=input_ids.device)[None]
    if seen or not examples.any():
        return Context(positions=position_ids, places=places)
    return Context(position_ids, (examples[:, :, None] == examples[:, None]).tril()[:, None], places=places)


def _recompute(site: Site, x: Tensor, block: Callable[[Tensor], Tensor]) -> Tensor:
    """Unlike `LoopedLM.recompute`, this preserves the RNG state, for the dropout in a LoRA adapter."""
    return checkpoint(block, x, use_reentrant=False)
