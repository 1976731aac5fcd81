"""What only a GPU can show. `make test-gpu` runs these; they need no data and no network."""

import json
import subprocess

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from pipeline.evaluate import EvalRequest, evaluate
from pipeline.evaluate.queries import Query
from pipeline.execute.doctor import make_up_data
from pipeline.generate.decoder import Cache, Decoder
from pipeline.runtime.run_folder import RunFolder
from pipeline.train.config import build_config
from pipeline.train.reference import read_split, train_plainly
from tests.commands import LOOPED
from tests.evaluate.test_scorer import plain_logprob, score
from tests.shards import make_data, tiny_run
from tests.tiny import FIELD, RECENT, SCHEMES, random_ids, tiny_model
from tests.train.many_cases import launch_cases
from tests.train.passes import relative_error, training_pass
from tests.train.test_engine import ACCUMULATE, RATES, STAGES, scheme, stage

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

GPU = "cuda"
CASES = SCHEMES | FIELD | RECENT
FAST_KERNELS = {"head_dim": 64}  # a head size that cuDNN, flash and flex attention all take
LENGTH = 256
EXACT = {"train.precision": "fp32", "train.compile": False}
UPDATES = {
    # In fp32 only Newton-Schulz is rounded, so AdamW has to agree closely.
    **{f"adamw-{n}": (scheme("h-lg", **stage(n, **EXACT, **{"optim.name": "adamw"})), 2e-3) for n in STAGES},
    **{f"muon-{n}": (scheme("h-lg", **stage(n, **EXACT, **ACCUMULATE)), 0.1) for n in STAGES},
    **{f"bf16-compiled-{n}": (scheme("h-lg", **stage(n)), 0.2) for n in STAGES},
}


@pytest.mark.parametrize("name", [*CASES, "masked"])
def test_bf16_and_compiling_against_fp32_on_the_cpu(name):
    def run(device, precision, compiled=False):
        model = tiny_model(**CASES.get(name, {}), **FAST_KERNELS).to(device)
        return training_pass(model, precision, compiled, masked=name == "masked", length=LENGTH)

    torch.compiler.reset()
    (loss, exact), *found = run("cpu", "fp32"), run(GPU, "fp32"), run(GPU, "bf16"), run(GPU, "bf16", compiled=True)
    assert [each for each, _ in found] == pytest.approx([loss] * 3, abs=0.02)
    fp32, eager, compiled = (relative_error(gradients, exact) for _, gradients in found)
    assert fp32 < 1e-3 and eager < 0.1 and compiled < 2 * eager
    assert max(relative_error(found[-1][1], {key: each}) for key, each in exact.items() if each.ndim == 2) < 0.3


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("gpu")
    data = make_data(root)
    cases = [{"config": tiny_run(data, root / name, **changes)} for name, (changes, _) in UPDATES.items()]
    resumed = tiny_run(data, root / "resumed", **UPDATES["adamw-1"][0])
    cases += [{"config": resumed, "stop_after": 3}, {"config": resumed | {"train.zero_stage": 3}}]
    result = launch_cases(root, cases, min(max(torch.cuda.device_count(), 1), 2))
    assert result.returncode == 0 and "error:" not in result.stderr, result.stderr[-6000:]
    return root


@pytest.mark.parametrize("name", UPDATES)
def test_the_update_against_one_plain_process(runs, name):
    changes, tolerance = UPDATES[name]
    config = build_config([tiny_run(runs / "data", **changes)], "test")
    start, (model, losses, _) = dict(train_plainly(config, []).model.named_parameters()), train_plainly(config, RATES)
    ends = load_file(runs / name / "model/model.safetensors"), dict(model.named_parameters())
    assert relative_error(*({key: end[key] - start[key] for key in start} for end in ends)) < tolerance
    assert [record["loss"] for record in RunFolder(runs / name).metrics()] == pytest.approx(losses, abs=0.02)


def test_saving_and_resuming(runs):
    assert [attempt.from_step for attempt in RunFolder(runs / "resumed").attempts()] == [0, 3]
    resumed, undisturbed = (load_file(runs / name / "model/model.safetensors") for name in ("resumed", "adamw-1"))
    torch.testing.assert_close(resumed, undisturbed, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.05)])
@pytest.mark.parametrize("name", ["base", "h-lg", "huginn"])
@torch.no_grad()
def test_evaluation_against_the_cpu(name, precision, tolerance, tmp_path):
    data, model = make_data(tmp_path), tiny_model(**CASES[name])
    model.save(tmp_path / "model", data / "tokenizer.json")
    request = {"model": tmp_path / "model", "out": tmp_path / "out", "data": data, "precision": precision}
    scores, ids = evaluate(EvalRequest(**request, loops="2,6")), read_split(data, "val")
    queries = [Query((5, 9, 2, 40, last), 2) for last in range(4)]
    found = score(tiny_model(**CASES[name]).to(GPU), queries, [2, 6], precision=precision)
    for loops in (2, 6):
        loss = F.cross_entropy(model(ids, loops).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).item()
        (row,) = (each for each in scores if (each.metric, each.loops) == ("loss", loops))
        assert row.value == pytest.approx(loss, abs=tolerance)
        assert found[loops] == pytest.approx([plain_logprob(model, each, loops) for each in queries], abs=4 * tolerance)


@pytest.mark.parametrize("name", ["base", "h-lg", "huginn", "ouro"])
@torch.no_grad()
def test_cached_generation_against_the_cpu(name):
    ids, lengths = random_ids(3, 9), (5, 1, 3)
    expected = tiny_model(**CASES[name])(ids, 6).logits
    decoder = Decoder(tiny_model(**CASES[name]).to(GPU), 6, Cache(len(ids), 9))
    found = [decoder.advance([row[:length].tolist() for row, length in zip(ids, lengths, strict=True)])[0]]
    for offset in range(3):
        places = [length + offset for length in lengths]
        found.append(decoder.feed(ids[range(3), places][:, None].tolist(), places)[:, 0])
    wanted = torch.stack([row[length - 1 : length + 3] for row, length in zip(expected, lengths, strict=True)])
    torch.testing.assert_close(torch.stack(found, 1).cpu(), wanted, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("name", "recompute"), [("qwen/4x7", "none"), ("llama/4x5", "block")])
def test_the_plan_is_at_most_a_tenth_above_the_peak(name, recompute, tmp_path):
    torch.cuda.empty_cache()
    data = make_up_data(tmp_path, vocab_size=1024, seq_len=2048, documents=10_000)
    arguments = [name, f"data.path={data}", f"run.dir={tmp_path / 'run'}", f"train.recompute={recompute}"]
    arguments += ["train.steps=3", "train.global_batch=16", "train.validate_every=2", "train.milestones=[]"]
    plan = subprocess.run([*LOOPED, "plan", *arguments, "--gpus=1", "--json"], check=True, capture_output=True)
    subprocess.run([*LOOPED, "train", *arguments, "--nproc=1"], check=True)
    *_, last = RunFolder(tmp_path / "run").metrics()
    planned = json.loads(plan.stdout)
    assert (
        last["peak_memory"]
        <= planned["memory_bytes"] - planned["memory"]["outside_torch"]
        <= 1.1 * last["peak_allocated"]
    )
