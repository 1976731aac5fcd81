import pytest

from pipeline import ModelConfig
from pipeline.model import Layout, ModelError
from tests.tiny import tiny_config

SCALING = ModelConfig(family="llama", layout="4x5").rope_scaling


@pytest.mark.parametrize("text", ["4x7", "0+4x7+0", "4×7", "4X7", " 0 + 4 x 7 + 0 "])
def test_spellings_of_one_layout_give_one_config(text):
    assert tiny_config(layout=text).layout == "0+4x7+0"


def test_depths_and_regimes():
    layout = Layout.parse("1+2x9+3")
    assert (layout.physical_depth, layout.executed_depth(), layout.executed_depth(27)) == (6, 22, 58)
    assert [layout.regime(loops) for loops in (8, 9, 10)] == ["under-unrolling", "horizon", "extrapolation"]


def test_a_key_overrides_the_variant_which_overrides_the_family():
    config = ModelConfig(family="llama", layout="1+2x5+1", variant="huginn", tie_word_embeddings=False)
    assert (config.hidden_size, config.rope_theta, config.rope_scaling) == (1536, 50_000, None)
    assert not config.tie_word_embeddings


BAD_VALUES = {
    "layout": ["", "28", "4*7", "1+4x7", "4x7+1", "0x7", "4x0", "4x1025", "1025x1", "4x7.5", "-1+4x7+0", "4 4x7", None],
    "family": ["gpt", None, ["qwen"]],
    "variant": ["ouroboros"],
    "initial": ["vector", None],
    "history": ["residual_channel"],
    "time": ["lg"],
    "injection_order": ["serial"],
    "loop_gate_base": ["output"],
    "history_window": [0, 1.5, True, "2"],
    "state_noise": [-0.1, float("nan"), "0.03", True],
    "noise_seed": [-1, 2**63, 0.5],
    "noise_at_inference": ["false"],
    "tie_word_embeddings": ["false", None],
    "hidden_size": [0, None],
    "head_dim": [7],
    "num_key_value_heads": [3, 0],
    "rms_norm_eps": [0, "1e-5"],
    "rope_theta": [float("inf")],
    "max_position_embeddings": [0],
    "rope_scaling": [
        "llama3",
        {"factor": 8.0},
        SCALING | {"rope_type": "yarn"},
        SCALING | {"factor": 0},
        SCALING | {"low_freq_factor": 4.0},
    ],
}


@pytest.mark.parametrize(("key", "value"), [(key, value) for key, values in BAD_VALUES.items() for value in values])
def test_a_bad_value_names_its_key(key, value):
    with pytest.raises(ModelError, match=rf"^model\.{key}: [^\n]+$"):
        tiny_config(**{key: value})


def test_a_misspelt_choice_gets_a_suggestion():
    with pytest.raises(ModelError, match="did you mean 'loop_gate'"):
        tiny_config(time="Loop-gate")


@pytest.mark.parametrize("variant", ["loopformer", "huginn"])
@pytest.mark.parametrize(
    ("key", "value"), [("initial", "scalar"), ("history", "dense"), ("time", "adaln"), ("state_noise", 0.03)]
)
def test_the_baselines_take_no_conditioning(variant, key, value):
    with pytest.raises(ModelError, match=rf"model\.{key}: cannot be combined with model\.variant {variant}"):
        tiny_config(variant=variant, layout="2x4", **{key: value})


def test_loopformer_has_no_prelude_or_coda():
    with pytest.raises(ModelError, match=r"model\.layout: .*no prelude or coda"):
        tiny_config(variant="loopformer", layout="0+2x4+1")
