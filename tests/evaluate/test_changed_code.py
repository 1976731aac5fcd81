"""Results of one code, or of whole weights, never stand beside those of another; and carried code needs consent."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from data_prep import ShardReader
from pipeline import analyze, evaluate, load_model
from pipeline.model import ModelError
from pipeline.model.registry import load_plugin
from pipeline.runtime.run_folder import RunFolder
from pipeline.runtime.scores import read_checkpoint_scores
from tests.analyze.helpers import rows
from tests.convert.samples import looped

pytestmark = pytest.mark.usefixtures("no_pictures")


@pytest.fixture
def options(save_model, shards, tmp_path):
    return {"model": save_model(initial="channel"), "data": shards, "sequences": 2, "out": tmp_path / "out"}


@pytest.fixture
def edited(options):
    """While it is entered, the injection scheme computes something else, as if Looped's own file had been edited."""
    scheme = type(load_model(options["model"]).initial)

    class Edit(pytest.MonkeyPatch):
        def __enter__(self):
            self.setattr(scheme, "forward", lambda _, hidden, anchor: hidden - anchor / 2)

        def __exit__(self, *_):
            self.undo()

    return Edit()


def losses(options, **changes):
    return [score.value for score in evaluate.evaluate(evaluate.EvalRequest(**options | changes))]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_loop_counts_added_after_an_edit_never_join_the_old_curve(options, edited, tmp_path):
    old, stored = losses(options, loops="1,3"), contents(options["out"])
    options |= {"loops": "1-4"}
    with edited:
        with pytest.raises(ModelError, match=r"no longer computes.*--allow-changed-code"):
            losses(options)
        assert contents(options["out"]) == stored
        options |= {"allow_changed_code": True}
        new = losses(options)
        assert new == losses(options, out=tmp_path / "fresh")
        assert not set(new) & set(old)
        assert evaluate.read_record(options["out"])["changed_code"]

    assert not evaluate.is_up_to_date(evaluate.EvalRequest(**options))
    assert losses(options)[::2] == old
    assert not set(losses(options)) & set(new)
    assert evaluate.is_up_to_date(evaluate.EvalRequest(**options))


def test_nor_do_they_for_a_model_that_has_no_probe(options, edited, tmp_path, capsys):
    (options["model"] / "checks.json").unlink()
    old = losses(options, loops="1,3")
    with edited:
        assert losses(options, loops="1-4") == losses(options, loops="1-4", out=tmp_path / "fresh")
        assert "that work is not used" in capsys.readouterr().err
    assert losses(options, loops="1-4")[::2] == old


def test_nor_do_the_scores_of_a_deleted_checkpoint(options, edited, save_model, tmp_path):
    run = RunFolder(tmp_path / "run")
    run.create({"id": "x", "steps": 30}, {})
    for step in (10, 20, 25):
        save_model(run.checkpoint(step), {"run_id": "x", "step": step, "tokens": step}, initial="channel", seed=step)
    options |= {"model": run.path, "checkpoints": True, "loops": 2, "allow_changed_code": True}
    losses(options)
    shutil.rmtree(run.checkpoint(10))
    with edited:
        losses(options)
    assert [score.step for score in read_checkpoint_scores(options["out"])] == [20, 25]


def test_nor_do_an_analysis_and_its_stored_measurements(options, edited):
    def measured(*flags):
        looped(*request.arguments(), "--nproc=1", *flags)
        return [row["val_loss"] for row in rows(request.out / "geometry.csv")]

    request = analyze.AnalysisRequest(loops=2, **options)
    old = measured()
    with edited:
        with pytest.raises(ModelError, match="--allow-changed-code"):
            measured()
        assert not set(measured("--allow-changed-code")) & set(old)
    assert not analyze.is_up_to_date(request)
    assert measured() == old


def test_damaged_weights_are_refused_and_the_scores_stay(options):
    losses(options := options | {"loops": 2})
    weights, stored = options["model"] / "model.safetensors", contents(options["out"])
    weights.write_bytes(weights.read_bytes()[:-4] + b"\0\0\0\0")
    assert not evaluate.is_up_to_date(evaluate.EvalRequest(**options))
    for request in (evaluate.EvalRequest(**options, allow_changed_code=True), analyze.AnalysisRequest(**options)):
        with pytest.raises(ModelError, match=r"model\.safetensors: damaged"):
            looped(*request.arguments(), "--nproc=1")
    assert contents(options["out"]) == stored


def test_a_plugin_variant_is_measured_only_with_consent(options, save_model, shards):
    plugin = load_plugin(Path(__file__).parents[2] / "examples" / "loop_lora.py")
    options |= {"model": save_model(variant="loop_lora", plugins=[plugin]), "loops": 5, "precision": "fp32"}
    requests = [evaluate.EvalRequest(**options), analyze.AnalysisRequest(**options)]
    for request in requests:
        with pytest.raises(ModelError, match=r"loop_lora\.py: .*--trust-code"):
            looped(*request.arguments(), "--nproc=1")
    assert not options["out"].exists()
    for request in requests:
        looped(*request.model_copy(update={"trust_code": True}).arguments(), "--nproc=1")

    ids = torch.from_numpy(ShardReader(shards, "val").read(range(2)))
    logits = load_model(options["model"], trust_code=True)(ids, 5).logits
    expected = pytest.approx(F.cross_entropy(logits[:, :-1].mT, ids[:, 1:]).item(), abs=1e-5)
    assert evaluate.read_scores(options["out"])[0].value == expected
    assert rows(options["out"] / "geometry.csv")[-1]["val_loss"] == expected
