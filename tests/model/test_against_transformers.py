"""The looped model against transformers' Llama and Qwen3, with the core's weights copied out once per loop."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers import Gemma2Config, Gemma2Model, LlamaConfig, LlamaForCausalLM, Qwen3Config, Qwen3ForCausalLM

from tests.tiny import WIDTHS, random_ids, tiny_model

LLAMA_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
QWEN_ROPE = {"rope_type": "default", "rope_theta": 1_000_000.0}
STOCK = {
    "llama": (LlamaForCausalLM, LlamaConfig, 1e-5, False, LLAMA_ROPE),
    "qwen": (Qwen3ForCausalLM, Qwen3Config, 1e-6, True, QWEN_ROPE),
}


def unrolled(model, loops, **widths):
    """The stock model for a 1+2xK+1 layout, and for each of its tensors the name of ours that it copies."""
    model_class, config_class, eps, tied, rope = STOCK[model.config.family]
    layers = ["prelude.0", *["core.0", "core.1"] * loops, "coda.0"]
    config = config_class(
        **(WIDTHS | widths),
        num_hidden_layers=len(layers),
        rms_norm_eps=eps,
        tie_word_embeddings=tied,
        rope_parameters=dict(rope),
        max_position_embeddings=131_072,
    )
    stock, sources = model_class(config).eval(), {}
    for name, parameter in stock.named_parameters():
        parts = name.removeprefix("model.").split(".")
        sources[name] = ".".join([layers[int(parts[1])], *parts[2:]] if parts[0] == "layers" else parts)
        parameter.data.copy_(model.get_parameter(sources[name]))
    assert set(sources.values()) == set(dict(model.named_parameters()))
    return stock, sources


@pytest.mark.parametrize("family", STOCK)
@pytest.mark.parametrize("loops", [1, 4, 9])
@torch.no_grad()
def test_logits(family, loops):
    model, ids = tiny_model(family=family), random_ids()
    assert_close(model(ids, loops).logits, unrolled(model, loops)[0](ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", STOCK)
@torch.no_grad()
def test_logits_up_to_position_2047_with_the_real_head_size(family):
    # 128 channels put frequencies in all three bands of llama3's scaling.
    widths = {"head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    model, ids = tiny_model(family=family, **widths), random_ids(1, 2048)
    assert_close(model(ids, 2).logits, unrolled(model, 2, **widths)[0](ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", STOCK)
def test_a_shared_weights_gradient_is_the_sum_over_its_untied_copies(family):
    model, ids = tiny_model(family=family), random_ids()
    stock, sources = unrolled(model, 4)
    for network in (model, stock):
        F.cross_entropy(network(ids).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).backward()
    for name, parameter in model.named_parameters():
        copies = [stock.get_parameter(copy).grad for copy, source in sources.items() if source == name]
        assert len(copies) == (4 if name.startswith("core.") else 1)
        assert_close(parameter.grad, sum(copies), atol=1e-5, rtol=1e-4)


def one_loop(stock, model, rename=lambda name: name, offset=0):
    """`stock` with the core's layers and the final norm."""
    for name, parameter in stock.named_parameters():
        parameter.data.copy_(model.get_parameter(rename(name.replace("layers.", "core."))) + offset * ("norm" in name))
    return lambda hidden: stock.eval()(inputs_embeds=hidden, use_cache=False).last_hidden_state


def assert_each_loop(model, loop):
    ids = random_ids()
    hidden = model.embed_tokens(ids)
    for loops in range(1, 7):
        hidden = loop(hidden)
        assert_close(model(ids, loops).logits, model.lm_head(hidden), atol=1e-4, rtol=0)


@torch.no_grad()
def test_with_loop_norm_each_loop_is_a_whole_stock_model():
    model = tiny_model(layout="2x4", loop_norm=True)
    config = Qwen3Config(**WIDTHS, num_hidden_layers=2, rms_norm_eps=1e-6, rope_parameters=dict(QWEN_ROPE))
    assert_each_loop(model, one_loop(Qwen3ForCausalLM(config).model, model))


@torch.no_grad()
def test_each_of_ouros_loops_is_a_gemma_2():
    model = tiny_model(family="llama", layout="2x4", variant="ouro", rope_scaling=None, rope_theta=1e6)
    config = Gemma2Config(
        **WIDTHS,
        num_hidden_layers=2,
        rms_norm_eps=1e-5,
        rope_parameters=dict(QWEN_ROPE),
        hidden_activation="silu",
        query_pre_attn_scalar=WIDTHS["head_dim"],
        attn_logit_softcapping=None,
        layer_types=["full_attention"] * 2,
    )

    def rename(name):
        name = name.replace("post_attention_layernorm", "input_layernorm_2")
        name = name.replace("pre_feedforward_layernorm", "post_attention_layernorm")
        return name.replace("post_feedforward_layernorm", "post_attention_layernorm_2")

    assert_each_loop(model, one_loop(Gemma2Model(config), model, rename, offset=-1))
