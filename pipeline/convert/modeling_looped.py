"""A looped language model for transformers. The model itself is in the files that this one imports."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

from pipeline.model.config import ModelConfig
from pipeline.model.layout import Layout, check_loops
from pipeline.model.looped_lm import LoopedLM
from pipeline.model.state import Context, Site


class LoopedConfig(PreTrainedConfig):
    """`loops` is how often the core runs; change it freely. `looped` is the model as it was trained."""

    model_type = "looped"
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["cache"]

    loops: int = 1
    looped: dict[str, Any] | None = None
    use_cache: bool = True

    @property
    def num_hidden_layers(self) -> int:
        """Executed blocks, since each needs a layer of the cache."""
        return Layout.parse(self.looped["layout"]).executed_depth(check_loops(self.loops)) if self.looped else 0


class _CacheByDepth:
    def __init__(self, cache: DynamicCache, depth: int) -> None:
        if not isinstance(cache, DynamicCache):
            raise ValueError(f"a looped model takes a DynamicCache, not a {type(cache).__name__}")
        if len(cache.layers) != depth:
            if cache.get_seq_length():
                raise ValueError("this cache was filled at another loop count; start a new one")
            cache.layers[:] = [DynamicLayer() for _ in range(depth)]
        self.cache = cache

    def update(self, site: Site, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return self.cache.update(keys, values, site.depth)


class LoopedForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = LoopedConfig
    _tied_weights_keys: ClassVar[dict[str, str]] = {"looped.lm_head.weight": "looped.embed_tokens.weight"}
    # bf16 would round a gate of 1.003 to 1.
    _keep_in_fp32_modules_strict: ClassVar[list[str]] = ["looped.initial", "looped.history", "looped.time"]
    _no_split_modules: ClassVar[list[str]] = ["LoopedLM"]
    _supports_sdpa = True

    def __init__(self, config: LoopedConfig) -> None:
        super().__init__(config)
        check_loops(config.loops)
        self.looped = LoopedLM(ModelConfig(**config.looped or {}))
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.looped.embed_tokens

    def get_output_embeddings(self) -> nn.Module:
        return self.looped.lm_head

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: DynamicCache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        loops: int | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast | tuple[Any, ...]:
        for name in ("inputs_embeds", "output_attentions", "output_hidden_states"):
            if kwargs.get(name) is not None and kwargs[name] is not False:
                raise ValueError(f"a looped model does not support {name}")
        loops = check_loops(self.config.loops if loops is None else loops)
        cache = kwargs.pop("past_key_values", None) if cache is None else cache
        if use_cache is None:
            use_cache = self.config.use_cache and not self.training
        if cache is None and use_cache:
            cache = DynamicCache()
        slots = None if cache is None else _CacheByDepth(cache, self.looped.layout.executed_depth(loops))
        seen, length = 0 if cache is None else cache.get_seq_length(), input_ids.shape[1]

        if attention_mask is None:
            context = Context(positions=torch.arange(seen, seen + length, device=input_ids.device)[None], cache=slots)
        elif attention_mask.shape == (len(input_ids), seen + length):
            context = Context.padded(attention_mask, length, slots)
        else:
            raise ValueError(f"attention_mask must be [batch, cached + new tokens], not {list(attention_mask.shape)}")
        if position_ids is not None:
            context = replace(context, positions=position_ids)

        hidden = self.looped.read_out(self.looped.unroll(self.looped.embed(input_ids, loops, context)))
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.looped.lm_head(hidden[:, kept])
        loss = None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=logits.shape[-1], **kwargs)
        output = CausalLMOutputWithPast(loss=loss, logits=logits, cache=cache)
        return output.to_tuple() if kwargs.get("return_dict") is False else output
