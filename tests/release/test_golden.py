"""Training gives the release's numbers. v1/golden.json also says how far each wrong setting would move them."""

import json

import pytest
from safetensors.torch import load_file

from tests.release import stored

GOLDEN = stored.recorded("golden")


def assert_same_curves(run, expected):
    found = stored.curves(run)
    for metric, values in expected.items():
        assert found[metric] == pytest.approx(values, rel=stored.tolerance(metric)), metric


@pytest.mark.parametrize("name", GOLDEN["cases"])
def test_training_gives_the_released_losses(trained, name):
    assert_same_curves(trained / name, GOLDEN["curves"][name])


def test_a_released_checkpoint_resumes_to_the_released_model(trained):
    before, after = trained / "runs" / stored.recorded("run")["name"], trained / "resumed"
    assert_same_curves(after, stored.curves(before))
    # Starting again would give the same numbers, but other times.
    old, new = ((run / "metrics.jsonl").read_text().splitlines() for run in (before, after))
    kept = [json.loads(a)["time"] == json.loads(b)["time"] for a, b in zip(old, new, strict=True)]
    assert kept == [True] * 8 + [False] * 8

    for file in ("model/model.safetensors", "checkpoints/step-0000016/optimizer.safetensors"):
        expected, found = load_file(before / file), load_file(after / file)
        assert found.keys() == expected.keys()
        for name, tensor in expected.items():
            assert (found[name] - tensor).norm() <= 1e-3 * tensor.norm(), name
    assert (after / "checkpoints/step-0000008/keep").is_file()
