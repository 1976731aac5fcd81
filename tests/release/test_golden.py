"""Training gives the releases' numbers. v1/golden.json also says how far each wrong setting would move them."""

import json

import pytest

from tests.release import stored
from tests.release.stored import V1, V2, assert_same_curves, assert_same_tensors, each_release


@pytest.mark.parametrize(("release", "name"), each_release(lambda release: release.recorded("golden")["cases"]))
def test_training_gives_the_released_losses(trained, release, name):
    assert_same_curves(trained[release] / name, release.recorded("golden")["curves"][name])


def kept_steps(before, after):
    """Starting again would give the same numbers, but other times."""
    old, new = ((run / "metrics.jsonl").read_text().splitlines() for run in (before, after))
    return [json.loads(a)["time"] == json.loads(b)["time"] for a, b in zip(old, new, strict=False)]


def test_a_released_checkpoint_resumes_to_the_released_model(trained):
    before, after = trained[V1] / "runs" / V1.recorded("run")["name"], trained[V1] / "resumed"
    assert_same_curves(after, stored.curves(before))
    assert kept_steps(before, after) == [True] * 8 + [False] * 8
    for file in ("model/model.safetensors", "checkpoints/step-0000016/optimizer.safetensors"):
        assert_same_tensors(after / file, before / file)
    assert (after / "checkpoints/step-0000008/keep").is_file()


def test_a_plugins_run_that_was_killed_ends_as_the_release_would_have_ended_it(trained):
    cut, after, undisturbed = (trained[V2] / name for name in ("runs/cut", "resumed", "runs/uncut"))
    assert_same_curves(after, stored.curves(undisturbed))
    assert kept_steps(cut, after) == [True] * 8 + [False] * 2
    assert_same_tensors(after / "model/model.safetensors", undisturbed / "model/model.safetensors")
