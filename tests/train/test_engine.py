"""Real accelerate and DeepSpeed launches against one plain process. Four launches serve all of these tests."""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from pipeline import LoopedLM, load_model
from pipeline.model import ModelFolder
from pipeline.model.cost import Cost
from pipeline.runtime.run_folder import RunFolder
from pipeline.train.config import build_config
from pipeline.train.reference import read_split, train_plainly
from tests.data_prep.file_server import FileServer
from tests.shards import make_answers, make_data, tiny_run
from tests.tiny import FIELD, RECENT, SCHEMES, tiny_model
from tests.train.many_cases import launch_cases

STAGES = (0, 1, 2, 3)
# Six steps with 30% warm-up (two steps) and 50% decay (three).
RATES = [3e-3 * factor for factor in (1 / 2, 1, 1, 1, 2 / 3, 1 / 3)]


def scheme(name, **changes):
    return {f"model.{key}": value for key, value in (SCHEMES | FIELD | RECENT)[name].items()} | changes


def stage(number, **changes):
    return {"train.zero_stage": number} | changes


ACCUMULATE = {"train.micro_batch": 2}  # a ceiling: two ranks take three micro-batches of one
SAMPLED = {"train.loop_sampling": "uniform", "train.backprop_loops": 2, "model.state_noise": 0.03}
SAVING = scheme("h-lg", **{"train.checkpoint_every": 2, "model.state_noise": 0.03})

PARITY = {
    **{f"stage{n}": stage(n) for n in STAGES},
    **{f"stage{n}-accumulating": stage(n, **ACCUMULATE) for n in STAGES},
    # Under ZeRO-3 each pass is slow, so of the schemes only `sampled` accumulates there.
    **{
        f"{name}-stage{n}": scheme(name, **stage(n, **(ACCUMULATE if n == 2 else {})))
        for name in ("h-lg", "i-h-adaln", "loopformer", "huginn")
        for n in (2, 3)
    },
    **{f"sampled-stage{n}": scheme("i-h-lg", **stage(n, **SAMPLED, **ACCUMULATE)) for n in STAGES},
    **{f"unused-prelude-stage{n}": stage(n, **SAMPLED, **ACCUMULATE) for n in (1, 2, 3)},
    # With the recipe's eps, Adam turns the rounding noise of a gradient that is truly zero into whole steps.
    **{
        f"{name}-adamw": scheme(name, **{"optim.name": "adamw", "optim.eps": 1e-6}) for name in ("loopformer", "huginn")
    },
    **{
        f"recompute-{kind}-stage{n}": scheme("h-lg", **stage(n, **{"train.recompute": kind}))
        for kind in ("loop", "block")
        for n in (2, 3)
    },
    "compiled": scheme("h-lg", **stage(2, **{"train.compile": True, "train.recompute": "loop"})),
    "unclipped": {"optim.clip": 0},
}
EXAMPLES = Path(__file__).parents[2] / "examples"
MIXED = {"data.path": None, "data.mix": {"data": 0.6, "answers": 0.4}}
GROUPS = [
    {"match": "history.*", "lr_scale": 3, "weight_decay": 0},
    {"match": "core.0.mlp.*", "optimizer": "adamw", "lr_scale": 0.5},
    {"match": "lm_head.*", "optimizer": "muon"},
]
KNOBS = {"train.objective": "every_loop", "train.loop_weights": "linear", "train.loop_ramp": 0.5}
KNOBS |= {"optim.schedule": "cosine", "optim.final_lr": 0.1, "optim.groups": GROUPS, "model.tie_word_embeddings": False}
# Two steps of warm-up, and a cosine from 1 to 0.1 over the other four.
COSINE = [3e-3 * factor for factor in (1 / 2, 1, 1, 0.868198, 0.55, 0.231802)]
MANY_EXPERTS = {"count": 32, "active": 2, "width": 8, "balance_weight": 0.1}
GATED = {"train.objective": "exit_gate"}
RECIPES = {
    **{
        f"knobs-stage{n}": scheme("h-lg", **stage(n, **KNOBS, **MIXED, **(ACCUMULATE if n < 3 else {}))) for n in STAGES
    },
    **{f"masked-stage{n}": stage(n, **MIXED, **ACCUMULATE, **{"data.mask_documents": True}) for n in (0, 2)},
    **{f"ouro-stage{n}": scheme("ouro", **stage(n, **GATED, **MIXED)) for n in STAGES},
    **{f"{name}-stage2": scheme(name, **stage(2)) for name in FIELD if not name.startswith("ouro")},
    "ouro-h-adaln-stage2": scheme("ouro-h-adaln", **stage(2, **GATED)),
    # Of 32 experts a rank picks only some, and its sequences hold different amounts of padding.
    **{
        f"experts-stage{n}": stage(n, **MIXED, **(ACCUMULATE if n < 3 else {}), **{"model.experts": MANY_EXPERTS})
        for n in STAGES
    },
    # On the usual seed, two experts tie within 5e-8 for one token, and rounding picks between them.
    "experts-recomputed": scheme("experts", **stage(2, **{"train.recompute": "loop", "data.mask_documents": True}))
    | {"train.seed": 2},
    "lanes-stage3": scheme("lanes", **stage(3)),
    "dory-stage3": scheme("dory", **stage(3, **{"data.mask_documents": True})),
    "parcae-stage3": scheme("parcae", **stage(3)),
    "gated": {"plugins": [str(EXAMPLES / "gated.py")], "model.initial": "gated", "model.options.gate_bias": -1},
    "loop-lora": {"plugins": [str(EXAMPLES / "loop_lora.py")], "model.variant": "loop_lora", "train.zero_stage": 3},
}
RETROFIT = scheme("retrofit", **{"train.init_from": "pretrained"})
CORE = RETROFIT | {"train.trainable": ["core.*", "loop_mix.*", "variant.*"]}
TAUGHT = {"train.objective": "distill", "train.teacher": "teacher", "train.teacher_loops": 7}
RECIPES |= {
    **{f"frozen-stage{n}": CORE | stage(n, **(ACCUMULATE if n < 3 else {})) for n in STAGES},
    # The first step runs one loop, which reaches nothing that trains.
    **{
        f"gates-stage{n}": RETROFIT | stage(n, **{"train.trainable": "loop_mix.*", "train.loop_ramp": 0.5})
        for n in (0, 2, 3)
    },
    "one-number": RETROFIT | {"model.initial": "scalar", "train.trainable": "initial.alpha"},
    "frozen-compiled": CORE | stage(2, **{"train.compile": True, "train.recompute": "loop"}),
    "distilled": TAUGHT | ACCUMULATE,
    "distilled-stage3": TAUGHT | CORE | stage(3, **MIXED) | {"data.mask_documents": True},
}
RECIPES["distilled-stage3"] |= {"train.distill_weight": 0.7, "train.distill_temperature": 2}
ALSO_ON_ONE_RANK = [name for name in PARITY if name.startswith("stage") or not name.endswith(("stage3", "compiled"))]
VALIDATED = ["stage1-1", "stage1-accumulating-2", "h-lg-stage3-2", "huginn-stage2-2"]
# A validation takes up to as long as its run. Enough others make one, on every ZeRO stage.
UNVALIDATED = {f"{name}-{ranks}" for name in PARITY for ranks in (1, 2)} - {*VALIDATED, "compiled-2"}
UNVALIDATED |= {f"nan-{n}" for n in STAGES} | {f"small-bucket-{n}" for n in STAGES} | {"three-ranks-1"}
UNVALIDATED |= {f"{name}-2" for name in RECIPES if name.startswith(("gates", "one-", "distilled", "frozen-c"))}
# The plain process shares the model with the engine, so only these show a tuning that changes both.
GOLDEN_LOSSES = {
    "stage1": [4.58014, 4.56761, 4.54269, 4.54305, 4.49389, 4.46808],
    "h-lg-stage2": [4.58014, 4.56759, 4.54251, 4.54265, 4.49316, 4.46739],
    "i-h-adaln-stage2": [4.58014, 4.5667, 4.54102, 4.53946, 4.48819, 4.45836],
    "loopformer-stage2": [4.59236, 4.55961, 4.48762, 4.46074, 4.38776, 4.31852],
    "huginn-stage2": [4.82952, 4.79479, 4.74839, 4.73871, 4.53239, 4.6061],
}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    root = tmp_path_factory.mktemp("engine")
    data = make_data(root)
    tiny_model().save(root / "pretrained", data / "tokenizer.json")
    tiny_model(1, family="llama", layout="2x2", time="loop_gate").save(root / "teacher", data / "tokenizer.json")
    make_answers(data)

    def settings(changes, folder=None):
        changes = changes | {
            key: str(root / changes[key]) for key in changes.keys() & {"train.init_from", "train.teacher"}
        }
        mix = {str(root / name): weight for name, weight in changes.get("data.mix", {}).items()}
        return tiny_run(
            data, folder, **{"data.mix": mix or None} | {k: v for k, v in changes.items() if k != "data.mix"}
        )

    def case(name, changes, **fault):
        unvalidated = {"train.validate_every": 0} if name in UNVALIDATED else {}
        return {"config": settings(changes | unvalidated, root / name), **fault}

    def launch(nproc, cases, succeeds=True):
        result = launch_cases(root, cases, nproc)
        assert (result.returncode == 0) == succeeds, result.stderr[-6000:]
        return result.stderr + result.stdout

    halfway = str(root / "halfway")
    milestone = {"train.milestones": ["stable"], "train.checkpoint_every": 1, "train.keep_checkpoints": 1}
    fork = {"train.fork_from": str(root / "milestone/checkpoints/step-0000003")}
    longer = {"train.steps": 9, "optim.warmup": 2 / 9, "optim.decay": 1 / 3}
    first_log = launch(
        2,
        [
            *(case(f"{name}-2", changes) for name, changes in (PARITY | RECIPES).items()),
            case("settle", {"plugins": [str(EXAMPLES / "settle.py")], "train.objective": "settle"}),
            case("frozen-resized", CORE | stage(3), stop_after=3),
            case("mixed", SAVING | MIXED),
            case("mixed-killed", SAVING | MIXED, stop_after=3),
            *(case(f"bf16-{n}", scheme("h-lg", **stage(n, **{"train.precision": "bf16"}))) for n in STAGES),
            *(case(f"nan-{n}", stage(n, **ACCUMULATE), nan_at=[3]) for n in STAGES),
            *(case(f"small-bucket-{n}", stage(n, **ACCUMULATE), bucket=2000) for n in (1, 2, 3)),
            case("diverged", SAVING | {"train.max_skipped": 3, "train.steps": 9}, nan_at=[3, 4, 5, 6]),
            case("undisturbed", SAVING),
            case("slow-disk", SAVING | {"train.keep_checkpoints": 3}, slow_save_at=2),
            case("profiled", SAVING | {"train.profile": [2, 3]}),
            case("halfway", SAVING, stop_after=3),
            case("resized", SAVING, stop_after=1),
            case("milestone", milestone),
            case("killed", SAVING, killed_saving=4),
        ],
        succeeds=False,
    )
    left_by_kill = sorted(path.name for path in (root / "killed/checkpoints").iterdir())
    launch(
        1,
        [
            *(case(f"{name}-1", PARITY[name]) for name in ALSO_ON_ONE_RANK),
            *(case(f"moved-{name}", scheme(name, **{"train.steps": 3})) for name in SCHEMES),
            case("resized", SAVING | stage(0, **ACCUMULATE), stop_after=2),
            case("mixed-killed", SAVING | MIXED | stage(0)),
            case("frozen-resized", CORE | stage(1)),
            case("deeper", {"train.init_from": str(root / "pretrained"), "model.layout": "1+2x6+1", "train.steps": 1}),
            case("disk-full", SAVING, disk_full_at=4),
            case("out-of-memory", {}, out_of_memory_at=2),
            case("exploding", {"optim.lr": 1e30, "train.steps": 4}),
            case("warm", scheme("h-lg", **{"train.init_from": str(root / "pretrained"), "train.steps": 1})),
        ],
    )
    reblended = {"data.path": None, "data.mix": {"data": 1, "answers": 2}, "model.layout": "1+2x5+1", "train.steps": 8}
    with FileServer(root) as server:
        remote = case("remote", SAVING | MIXED | {"data.cache": str(root / "cache")})
        remote["config"]["data"]["mix"] = {f"{server.url}/{name}": share for name, share in MIXED["data.mix"].items()}
        log = launch(
            2,
            [
                case("killed", SAVING),
                case("resumed", SAVING, copy_of=halfway),
                case("flipped", SAVING, copy_of=halfway, flip_byte_in="checkpoints/step-0000003/optimizer.safetensors"),
                case("resized", SAVING | stage(3), stop_after=1),
                case("resized", SAVING | stage(2)),
                case("forked", fork | longer),
                case("longer", longer),
                case(
                    "reblended", SAVING | reblended | {"train.fork_from": str(root / "mixed/checkpoints/step-0000004")}
                ),
                remote,
            ],
        )
    launch(3, [case(f"three-ranks-{n}", scheme("i-h-adaln", **stage(n))) for n in (1, 3)])
    return SimpleNamespace(
        data=data,
        root=root,
        log=first_log + log,
        left_by_kill=left_by_kill,
        run=lambda name: RunFolder(root / name),
        weights=lambda name: load_file(root / name / "model/model.safetensors"),
        config=lambda changes: build_config([settings(changes)], "test"),
    )


def assert_weights(found, expected, tolerance):
    expected = dict(expected.named_parameters()) if isinstance(expected, LoopedLM) else expected
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


def column(run, key):
    return [record[key] for record in run.metrics()]


@pytest.mark.parametrize("name", PARITY)
def test_training_equals_one_plain_process(lab, name):
    model, losses, norms = train_plainly(lab.config(PARITY[name]), RATES)
    assert min(norms) > 0.25, "clipping must be active"
    for ranks in (1, 2) if name in ALSO_ON_ONE_RANK else (2,):
        run = lab.run(f"{name}-{ranks}")
        assert run.attempts()[0].ranks == ranks
        assert_weights(lab.weights(run.path.name), model, 1e-5)
        assert column(run, "loss") == pytest.approx(losses, abs=1e-5)
        assert column(run, "grad_norm") == pytest.approx(norms, rel=1e-4)
        assert column(run, "lr") == pytest.approx(RATES)


@pytest.mark.parametrize("name", RECIPES)
def test_other_recipes_equal_one_plain_process(lab, name):
    rates, run = COSINE if name.startswith("knobs") else RATES, lab.run(f"{name}-2")
    model, losses, norms = train_plainly(lab.config(RECIPES[name]), rates)
    assert_weights(lab.weights(run.path.name), model, 2e-5)
    assert column(run, "loss") == pytest.approx(losses, abs=1e-5)
    assert column(run, "grad_norm") == pytest.approx(norms, rel=1e-4)
    assert column(run, "lr") == pytest.approx(rates, rel=1e-5)


@pytest.mark.parametrize("name", [*(f"frozen-stage{n}-2" for n in STAGES), "frozen-resized"])
def test_frozen_parameters_keep_every_bit_and_have_no_state(lab, name):
    parent, found = load_file(lab.root / "pretrained/model.safetensors"), lab.weights(name)
    changed = {key for key in parent if not torch.equal(found[key], parent[key])}
    assert changed == {key for key in parent if key.startswith("core.")}
    moments = load_file(lab.run(name).checkpoint(6) / "optimizer.safetensors")
    assert {key.partition("/")[0] for key in moments} == changed | (found.keys() - parent.keys())
    assert_weights(found, lab.weights("frozen-stage1-2"), 1e-5)


def test_a_run_says_what_it_loaded_and_whether_it_starts_as_its_parent(lab):
    parent = lab.run("frozen-stage1-2").info()["parent"]
    assert parent["loaded"] == ["embed_tokens.*", "prelude.*", "core.*", "coda.*", "norm.*"]
    assert parent["fresh"] == ["variant.*", "loop_mix.*"]
    # The parent loops, and the new gates close its later loops.
    assert "starting fresh: variant.*, loop_mix.*\ntrain.init_from: the model does not start as its parent" in lab.log


def test_the_ramp_and_each_loops_loss_are_logged(lab):
    records = list(lab.run("knobs-stage1-2").metrics())
    assert [record["loops"] for record in records] == [1, 2, 3, 4, 4, 4]
    last = records[-1]
    assert last["objective"] == pytest.approx(sum(t * last[f"loop_loss/{t}"] for t in (1, 2, 3, 4)) / 10, abs=1e-5)


def test_a_plugins_objective_trains_and_is_logged(lab):
    records = list(lab.run("settle").metrics())
    assert [each["objective"] for each in records] == pytest.approx([x["loss"] + 0.1 * x["movement"] for x in records])
    assert records[0]["loss"] == pytest.approx(GOLDEN_LOSSES["stage1"][0], abs=1e-4) and records[0]["movement"] > 0
    assert records[-1]["loss"] < records[0]["loss"] - 0.05


def test_a_mixture_resumes_on_other_ranks_and_reads_the_same_from_a_url(lab):
    assert [attempt.ranks for attempt in lab.run("mixed-killed").attempts()] == [2, 1]
    assert_weights(lab.weights("mixed-killed"), lab.weights("mixed"), 1e-5)
    assert column(lab.run("remote"), "loss") == column(lab.run("mixed"), "loss")


def test_each_source_has_its_validation_loss(lab):
    model, last = load_model(lab.root / "mixed"), list(lab.run("mixed").metrics())[-1]
    inputs, labels, _ = read_split(lab.root / "answers", "val")[:5].unbind(1)
    loss = F.cross_entropy(model(inputs).logits.flatten(0, 1), labels.flatten()).item()
    assert last["source_val_loss/answers/r4"] == pytest.approx(loss, abs=1e-5)
    assert last["val_loss/r4"] == pytest.approx(0.4 * loss + 0.6 * last["source_val_loss/data/r4"], abs=1e-5)


def test_a_fork_may_change_the_blend_and_the_loop_count(lab):
    lineage = ModelFolder.open(lab.root / "reblended").lineage
    taken = {Path(lineage["sources"][key]).name: count for key, count in lineage["sequences_taken"].items()}
    # 24 sequences at 3:2, and then 24 at 1:2.
    assert taken == {"data": 14 + 8, "answers": 10 + 16}
    assert (column(lab.run("reblended"), "loops"), column(lab.run("deeper"), "loops")) == ([5] * 4, [6])
    # The fork inherits four steps at K = 4 and takes four at K = 5. A run that takes only the weights inherits none.
    fork, deeper = lab.run("reblended").info(), lab.run("deeper").info()
    forward = Cost(**fork["cost"]).forward_flops
    assert fork["flops_per_token"] == pytest.approx(3 * (forward(4) + forward(5)) / 2, abs=1)
    assert deeper["flops_per_token"] == 3 * forward(6)


@pytest.mark.parametrize("name", GOLDEN_LOSSES)
def test_golden_losses(lab, name):
    assert column(lab.run(f"{name}-2"), "loss") == pytest.approx(GOLDEN_LOSSES[name], abs=1e-4)


@pytest.mark.parametrize("number", (1, 3))
def test_three_ranks_which_divide_no_matrix_evenly(lab, number):
    model, _, _ = train_plainly(lab.config(scheme("i-h-adaln")), RATES)
    assert_weights(lab.weights(f"three-ranks-{number}"), model, 1e-5)


@pytest.mark.parametrize("number", (1, 2, 3))
def test_an_embedding_larger_than_a_bucket_as_at_the_real_sizes(lab, number):
    assert_weights(lab.weights(f"small-bucket-{number}"), train_plainly(lab.config({}), RATES).model, 1e-5)


def test_deepspeed_is_configured_from_our_config(lab):
    written = json.loads((lab.root / "stage2-accumulating-2/deepspeed.json").read_text())
    assert (written["train_micro_batch_size_per_gpu"], written["gradient_accumulation_steps"]) == (1, 3)
    assert (written["zero_optimization"]["stage"], written["gradient_clipping"]) == (2, 0.25)


@pytest.mark.parametrize("number", STAGES)
def test_bf16_stays_close_to_fp32(lab, number):
    config = lab.config(scheme("h-lg"))
    model, losses, _ = train_plainly(config, RATES)
    start, _, _ = train_plainly(config, [])
    found = lab.weights(f"bf16-{number}")
    error = sum((found[name] - weight).square().sum() for name, weight in model.named_parameters())
    travelled = sum((a - b).square().sum() for a, b in zip(model.parameters(), start.parameters(), strict=True))
    assert 1e-4 < (error / travelled).sqrt() < 0.1
    assert column(lab.run(f"bf16-{number}"), "loss") == pytest.approx(losses, abs=0.01)
    assert {weight.dtype for weight in found.values()} == {torch.float32}


@pytest.mark.parametrize("name", [name for name in SCHEMES if name != "base"])
def test_training_moves_every_adapter_parameter(lab, name):
    start, _, _ = train_plainly(lab.config(scheme(name)), [])
    found, decayed = (
        lab.weights(f"moved-{name}"),
        math.prod(1 - 0.1 * lr for lr in column(lab.run(f"moved-{name}"), "lr")),
    )
    adapters = {key: value for key, value in start.named_parameters() if key.startswith(("initial", "history", "time"))}
    assert adapters
    for key, value in adapters.items():
        assert (found[key] - decayed * value).abs().max() > 1e-5, key


@pytest.mark.parametrize("name", VALIDATED)
def test_validation_during_training(lab, name):
    model, ids = load_model(lab.root / name), read_split(lab.data, "val")[:5]
    last = list(lab.run(name).metrics())[-1]
    for loops in (2, 4, 8, 12):
        loss = F.cross_entropy(model(ids, loops=loops).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
        assert last[f"val_loss/r{loops}"] == pytest.approx(loss.item(), abs=1e-5)
    state = model.unroll(model.embed(ids, 12), 5)
    assert last["state_norm/loop5"] == pytest.approx(state.hidden.norm(dim=-1).mean().item(), rel=1e-5)


@pytest.mark.parametrize("number", STAGES)
def test_nan_on_one_rank_skips_the_step_on_all(lab, number):
    model, _, _ = train_plainly(lab.config({}), RATES, skip=[3])
    run = lab.run(f"nan-{number}")
    assert_weights(lab.weights(run.path.name), model, 1e-5)
    assert column(run, "skipped") == [0, 0, 1, 1, 1, 1]
    assert column(run, "loss")[2] is None


def test_repeated_nans_end_the_run_and_keep_the_last_good_checkpoint(lab):
    run = lab.run("diverged")
    assert (run.attempts()[-1].outcome, run.checkpoint_steps(), run.is_finished()) == ("diverged", [2], False)
    assert "3, 4, 5" in run.attempts()[-1].reason


def test_a_short_run_that_blows_up_is_not_called_finished(lab):
    assert (lab.run("exploding").attempts()[-1].outcome, lab.run("exploding").is_finished()) == ("diverged", False)


@pytest.mark.parametrize(("name", "from_step"), [("resumed", 3), ("killed", 2), ("flipped", 2)])
def test_resuming_is_bit_exact(lab, name, from_step):
    run = lab.run(name)
    assert [attempt.from_step for attempt in run.attempts()] == [0, from_step]
    assert_weights(lab.weights(name), lab.weights("undisturbed"), 0)
    assert column(run, "step") == [1, 2, 3, 4, 5, 6]
    assert column(run, "loss") == column(lab.run("undisturbed"), "loss")


def test_a_kill_in_mid_save_leaves_no_checkpoint_for_that_step(lab):
    assert lab.left_by_kill == [".partial-step-0000004", "step-0000002"]
    assert sorted(path.name for path in lab.run("killed").checkpoints.iterdir()) == ["step-0000004", "step-0000006"]


def test_a_damaged_checkpoint_is_named_and_kept(lab):
    assert "warning: " + str(lab.root / "flipped/checkpoints/step-0000003/optimizer.safetensors") in lab.log
    assert (lab.root / "flipped/checkpoints/damaged-step-0000003").is_dir()


def test_resuming_at_other_world_sizes_and_stages(lab):
    attempts = lab.run("resized").attempts()
    assert [(each.ranks, each.from_step, each.outcome) for each in attempts] == [
        (2, 0, "stopped"),
        (1, 1, "stopped"),
        (2, 3, "stopped"),
        (2, 4, "finished"),
    ]
    assert_weights(lab.weights("resized"), lab.weights("undisturbed"), 1e-5)


def test_a_checkpoint_is_a_model(lab):
    model, _, _ = train_plainly(lab.config(SAVING), RATES[:3])
    assert_weights(dict(load_model(lab.run("halfway").checkpoint(3)).named_parameters()), model, 1e-5)


def test_training_goes_on_while_a_checkpoint_is_written_and_changes_nothing_in_it(lab):
    found = load_file(lab.run("slow-disk").checkpoint(2) / "model.safetensors")
    assert_weights(found, train_plainly(lab.config(SAVING), RATES[:2]).model, 1e-5)
    assert_weights(lab.weights("slow-disk"), lab.weights("undisturbed"), 0)


def test_a_profile_traces_its_steps_and_says_where_the_time_went(lab):
    events = json.loads((lab.root / "profiled/profile/steps-2-3.json").read_text())["traceEvents"]
    assert sum(event["name"] == "looped: forward" for event in events) == 2
    assert all(text in lab.log for text in ("Steps 2 to 3 took", "optimizer", "matrix products", "steps-2-3.json"))
    assert_weights(lab.weights("profiled"), lab.weights("undisturbed"), 0)


def test_pruning_keeps_milestones(lab):
    assert lab.run("milestone").checkpoint_steps() == [3, 6]


def test_a_fork_equals_the_longer_run_and_records_its_parent(lab):
    assert_weights(lab.weights("forked"), lab.weights("longer"), 0)
    parent = lab.run("forked").info()["parent"]
    assert (parent["run_id"], parent["step"]) == (lab.run("milestone").info()["id"], 3)
    assert column(lab.run("forked"), "step") == [4, 5, 6, 7, 8, 9]


def test_init_from_starts_at_the_given_weights_with_fresh_adapters(lab):
    config = lab.config({})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pipeline.train.reference.LoopedLM", lambda _: tiny_model())
        _, losses, _ = train_plainly(config, [1e-3])
    assert column(lab.run("warm"), "loss") == pytest.approx(losses, abs=1e-5)


def test_a_full_disk_leaves_the_last_checkpoint_whole(lab):
    from pipeline.train.checkpoints import newest_checkpoint

    run = lab.run("disk-full")
    assert "No space left on device" in run.attempts()[-1].reason
    assert [path.name for path in run.checkpoints.iterdir()] == ["step-0000002"]
    assert newest_checkpoint(run).step == 2


def test_running_out_of_memory_names_the_settings(lab):
    attempt = lab.run("out-of-memory").attempts()[-1]
    assert attempt.outcome == "failed"
    assert "train.micro_batch (now 6)" in attempt.reason and "train.recompute" in attempt.reason
