"""`train.trainable` and `train.teacher`, but for the real launches, which tests/train/test_engine.py has."""

import shutil

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from looped_common.errors import UserError
from pipeline.inference.batches import MicroBatch
from pipeline.model.registry import load_plugin
from pipeline.study.plan import Hardware, plan_run
from pipeline.train.config import build_config
from pipeline.train.cost import StepCost
from pipeline.train.draws import Paths
from pipeline.train.freezing import freeze, hide_frozen
from pipeline.train.job import OtherRun, run_dir
from pipeline.train.losses import distillation
from pipeline.train.objectives import measure
from pipeline.train.parents import first_model, report_start
from tests.convert.samples import EXAMPLES, write_byte_tokenizer
from tests.shards import make_data, tiny_run
from tests.tiny import RECENT, random_ids, tiny_model
from tests.train.test_guards import begin, check

RETROFIT = RECENT["retrofit"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_data(tmp_path_factory.mktemp("taught"))


def config_of(**changes):
    return build_config([tiny_run("none", **changes)], "test")


@pytest.mark.parametrize(
    ("model", "train"),
    [
        (RETROFIT, {"trainable": ["core.*", "loop_mix.*"]}),
        (RETROFIT, {"trainable": ["loop_mix.*"]}),
        (RETROFIT, {"trainable": ["variant.*"], "backprop_loops": 2}),
        (RETROFIT, {"trainable": ["loop_mix.*"], "backprop_loops": 2}),
        ({}, {"trainable": ["coda.*.mlp.down_proj.*"]}),
        ({}, {"trainable": ["embed_tokens.*"]}),
        ({"tie_word_embeddings": False}, {"trainable": ["lm_head.*"]}),
        ({"time": "adaln"}, {"trainable": ["time.*"], "objective": "every_loop"}),
        ({"initial": "dense"}, {"trainable": ["*"]}),
        ({}, {"trainable": ["core.1.*"], "objective": "distill", "teacher_loops": 6}),
    ],
    ids=str,
)
def test_the_flops_equal_torchs_count_of_a_real_step(model, train, tmp_path, monkeypatch):
    teacher = tiny_model(1, layout="1x2").requires_grad_(False) if "teacher_loops" in train else None
    if teacher:
        teacher.save(tmp_path)
    config = config_of(model=model, train=train | {"teacher": teacher and str(tmp_path)})
    student = freeze(tiny_model(**model), config.train.trainable).train()

    def attention(q, k, v, **_):
        """Half the products, as in a causal kernel, whose backward pass finds all three gradients."""
        joined = 0 * (q.sum() + k.sum() + v.sum())
        k, v = (each[:, :1, :8].expand(-1, 4, -1, -1) + joined for each in (k, v))
        return ((q + joined) @ k.mT).softmax(-1) @ v

    expected = StepCost(config, 16)(Paths(4))
    monkeypatch.setattr(F, "scaled_dot_product_attention", attention)
    monkeypatch.setattr("pipeline.train.losses._add_product", lambda total, a, b: total.add_(a @ b))
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        batch = MicroBatch.of_text(random_ids(2, 16))
        losses = measure(student, config.objective(), batch, Paths(4), torch.tensor(30), teacher)
        losses.get("objective", losses["loss"]).backward()
    assert counter.get_total_flops() / 32 == pytest.approx(expected, rel=1e-3)
    assert all(each.grad is None for each in student.parameters() if not each.requires_grad)


def test_the_plan_knows_what_is_frozen():
    whole, core = (plan_run(config_of(train={"trainable": each}), Hardware(gpus=1)) for each in (None, ["core.*"]))
    layer = 32 * (32 + 16 + 16 + 32) + 3 * 32 * 48 + 2 * 32 + 2 * 8
    assert core["trainable_parameters"] == sum(core["trained_by"].values()) == 2 * layer
    assert core["memory"]["optimizer"] == 4 * (2 * layer + 2 * (2 * 32 + 2 * 8))  # AdamW has two moments
    assert all(core["memory"][part] < whole["memory"][part] for part in ("gradients", "activations"))
    assert core["flops"] < whole["flops"] and core["checkpoint_bytes"] < whole["checkpoint_bytes"]


def test_deepspeed_is_shown_no_frozen_parameter():
    model = freeze(tiny_model(history="channel"), ["core.0.mlp.*"])
    before, names = model(random_ids()).logits, {name for name, _ in model.named_parameters()}
    frozen = hide_frozen(model)
    assert {name for name, _ in model.named_parameters()} == names - frozen.keys() and len(names - frozen.keys()) == 3
    assert torch.equal(model(random_ids()).logits, before) and model.lm_head.weight is model.embed_tokens.weight


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"trainable": ["core.*", "loopmix.*"]}, "'loopmix.\\*' matches no parameter"),
        ({"trainable": ["lm_head.*"]}, "tied to embed_tokens"),
        ({"trainable": []}, "train.trainable"),
        ({"trainable": ["prelude.*"], "backprop_loops": 1}, "no gradient can reach prelude"),
        ({"objective": "distill"}, "train.teacher is missing"),
        ({"teacher": "there"}, "has no use for it"),
        ({"objective": "distill", "teacher": "nowhere"}, "train.teacher: nowhere|train.teacher: /"),
    ],
)
def test_what_cannot_be_meant_is_refused(data, tmp_path, train, message):
    with pytest.raises(UserError, match=message):
        check(data, tmp_path, train=train)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        output = function(*args, **kwargs or {})
        self.size = max(self.size, output.numel() if isinstance(output, torch.Tensor) else 0)
        return output


@pytest.mark.parametrize(("share", "heat", "theirs"), [(1, 1, 50), (0.3, 2.5, 50), (0.5, 1, 44), (1, 0.5, 56)])
def test_distillation_equals_the_kl_divergence_of_plain_torch(share, heat, theirs, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr("pipeline.train.losses.chunk_rows", lambda *_: 4 * 16)
    student = torch.randn(150, 8, requires_grad=True), torch.randn(50, 8, requires_grad=True)
    teacher, targets, weights = (
        (torch.randn(150, 6), torch.randn(theirs, 6)),
        torch.randint(44, (150,)),
        torch.rand(150),
    )
    with LargestTensor() as largest:
        total, losses, divergences = distillation(student, teacher, targets, weights, share, heat)
        found = torch.autograd.grad(total, student)
    assert largest.size <= 150 * 8, "no logits are whole"

    logits = student[0] @ student[1].T
    p = F.pad((teacher[0] @ teacher[1][:50].T / heat).softmax(-1), (0, max(50 - theirs, 0)))
    kl = F.kl_div((logits / heat).log_softmax(-1), p, reduction="none").sum(-1)
    plain = F.cross_entropy(logits, targets, reduction="none")
    expected = weights @ (share * heat**2 * kl + (1 - share) * plain)
    torch.testing.assert_close((total, losses, divergences), (expected, plain, kl), atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(found, torch.autograd.grad(expected, student), atol=1e-4, rtol=1e-5)


def test_a_teachers_content_is_part_of_the_experiment_and_its_place_is_not(data, tmp_path):
    def taught(name, **more):
        return {"objective": "distill", "teacher": str(tmp_path / name), **more}

    tiny_model().save(tmp_path / "a", data / "tokenizer.json", lineage={"trained_on": []})
    shutil.copytree(tmp_path / "a", tmp_path / "copy")
    tiny_model(seed=1).save(tmp_path / "weights", data / "tokenizer.json")
    tiny_model(layout="1+2x8+1").save(tmp_path / "loops", data / "tokenizer.json")
    names = [
        run_dir(build_config([tiny_run(data, train=taught(name))], "")) for name in ("a", "copy", "weights", "loops")
    ]
    assert names[0] == names[1] and len(set(names)) == 3

    begin(job := check(data, tmp_path, train=taught("a")))
    assert 3 * job.flops() == 4 * check(data, tmp_path / "alone").flops()  # one more forward pass
    check(data, tmp_path, train=taught("copy"))
    for other in (taught("weights"), taught("loops"), taught("a", teacher_loops=2)):
        with pytest.raises(OtherRun, match=r"train.teacher"):
            check(data, tmp_path, train=other)
    shutil.rmtree(tmp_path / "a")
    with pytest.raises(UserError, match=r"train.teacher: .* has no config.json"):
        check(data, tmp_path, train=taught("a"))


def test_a_teacher_must_fit_the_data_and_its_code_must_be_trusted(data, tmp_path):
    train = {"objective": "distill", "teacher": str(tmp_path / "teacher")}
    for settings, message in [({"vocab_size": 99}, "has 99 tokens"), ({"max_position_embeddings": 8}, "context of 8")]:
        tiny_model(**settings).save(tmp_path / "teacher")
        with pytest.raises(UserError, match=message):
            check(data, tmp_path, train=train)
    tiny_model(initial="gated", plugins=[load_plugin(EXAMPLES / "gated.py")]).save(tmp_path / "teacher")
    with pytest.raises(UserError, match=r"run.trust_code=true"):
        check(data, tmp_path, train=train)
    check(data, tmp_path, train=train, run={"trust_code": True})
    tiny_model(vocab_size=258).save(tmp_path / "teacher", write_byte_tokenizer(tmp_path / "bytes.json"))
    with pytest.raises(UserError, match=r"train.teacher: .* another tokenizer"):
        check(data, tmp_path, train=train)


@pytest.mark.parametrize("plugins", [[], [str(EXAMPLES / "loop_lora.py")]], ids=["built in", "the released plugin"])
def test_init_from_adds_a_variant_whose_adapters_change_nothing_yet(data, tmp_path, plugins):
    (parent := tiny_model()).save(tmp_path / "parent")
    job = check(
        data, tmp_path, plugins=plugins, model={"variant": "loop_lora"}, train={"init_from": str(tmp_path / "parent")}
    )
    model = first_model(job.config, None).eval()
    assert torch.equal(model(random_ids(), 6).logits, parent(random_ids(), 6).logits)
    assert (job.parent["fresh"], len(model.config.plugins)) == (["variant.*"], len(plugins))


@pytest.mark.parametrize(
    ("parent", "ours", "message"),
    [
        ({"loop_mix": True}, {"loop_mix": False}, "loop_mix.weight would be dropped"),
        ({"variant": "loop_lora"}, {"options": {"rank": 4}}, r"would have the shape \[4, 32\]"),
        ({"variant": "loop_lora"}, {"layout": "1+2x2+1"}, "variant.adapters.2.0.weight would be dropped"),
        ({"variant": "ouro"}, {"variant": "standard"}, "is standard, but ouro"),
        ({"layout": "2x4"}, {"layout": "2x4", "variant": "loopformer"}, "layernorm.weight would be dropped"),
    ],
)
def test_init_from_loses_nothing_of_its_parent(data, tmp_path, parent, ours, message):
    tiny_model(**parent).save(tmp_path / "parent")
    with pytest.raises(UserError, match=message):
        check(data, tmp_path, model=ours, train={"init_from": str(tmp_path / "parent")})


@pytest.mark.parametrize(("mix", "verdict"), [(True, "starts as"), (False, "does not start as")])
def test_a_run_with_more_loops_starts_as_its_parent_only_behind_the_mix(data, tmp_path, capsys, mix, verdict):
    tiny_model(layout="1+2x1+1").save(tmp_path / "parent")
    train = {"init_from": str(tmp_path / "parent"), "trainable": ["core.*"]}
    config = check(data, tmp_path, model={"loop_mix": mix}, train=train).config
    report_start(first_model(config, None), config)
    said = capsys.readouterr().err
    assert f"the model {verdict} its parent" in said
    assert ("leaves out loop_mix.weight" in said) == any("loop_mix" in each for each in config.cautions()) == mix
