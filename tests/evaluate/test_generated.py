"""Folders that carry labels: the loss on them, and a generated task's accuracy by difficulty."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from data_prep import IGNORE, Recipe, ShardReader, prepare, read_manifest, read_task
from pipeline.analyze import AnalysisRequest, analyze
from pipeline.evaluate import EvalRequest, evaluate, is_up_to_date, read_record
from pipeline.runtime.scores import read_headline_items
from tests.tiny import tiny_model

GENERATORS = {
    "chain": {"steps": 5, "test_steps": 7},
    "addition": {"digits": 2, "test_digits": 3},  # several labels an item, and sequences that differ in how many
}


@pytest.fixture(scope="module", params=GENERATORS)
def generated(request, tmp_path_factory):
    """A model that has had just enough training to solve some items, and the options that score it."""
    root = tmp_path_factory.mktemp(request.param)
    generator = {"name": request.param, "items": 300, "test_items": 150, **GENERATORS[request.param]}
    prepare(Recipe(generator=generator, out=root / "data", val_fraction=0.1))
    manifest, levels = read_manifest(root / "data"), read_task(root / "data")
    model = tiny_model(vocab_size=manifest.vocab_size, layout="1x2", initial="channel")
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    inputs, labels = (torch.from_numpy(each[:8]) for each in (levels[0].inputs, levels[0].labels))
    for _ in range(25):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs).logits.mT, labels, ignore_index=IGNORE).backward()
        optimizer.step()
    model.save(root / "model", root / "data", manifest.eos_token)
    return model, {"model": root / "model", "data": root / "data", "precision": "fp32"}


@torch.no_grad()
def plain_loss(model, data, loops):
    reader = ShardReader(data, "val")
    inputs, labels, _ = map(torch.from_numpy, reader.samples(range(len(reader))))
    return F.cross_entropy(model(inputs, loops).logits.mT, labels, ignore_index=IGNORE).item()


@torch.no_grad()
def test_accuracy_and_loss_equal_a_plain_forward_pass(generated, tmp_path):
    model, options = generated
    request, levels = EvalRequest(loops="1,2", out=tmp_path, **options), read_task(options["data"])
    scores = {(score.task, score.loops): score for score in evaluate(request)}
    task, items = levels[0].name.partition("/")[0], read_headline_items(tmp_path)

    for column, loops in enumerate((1, 2)):
        solved = []
        for level in levels:
            guesses = model(torch.from_numpy(level.inputs), loops).logits.argmax(-1).numpy()
            solved.append(((guesses == level.labels) | (level.labels == IGNORE)).all(1))
            score = scores[level.name, loops]
            assert (score.metric, score.n, score.partial) == ("acc", len(guesses), False)
            assert (score.value, score.chance) == pytest.approx((solved[-1].mean(), level.chance))
        assert items[task][:, column].tolist() == np.concatenate(solved).tolist()
        expected = pytest.approx(plain_loss(model, options["data"], loops), abs=1e-5)
        assert scores["validation", loops].value == expected
        assert items["validation"][:, column].mean() == expected
    assert 0 < scores[task, 2].value < 1
    assert read_record(tmp_path)["hardest_trained"] == {task: None}, "its lineage names no training data"
    assert (tmp_path / "difficulty.png").read_bytes().startswith(b"\x89PNG")
    assert is_up_to_date(request)


def test_a_limit_takes_the_first_items_of_every_difficulty(generated, tmp_path, no_pictures):
    scores = evaluate(EvalRequest(loops="1", limit=3, out=tmp_path, **generated[1]))
    levels = [(score.task, score.n, score.partial) for score in scores if score.kind == "difficulty"]
    assert levels == [(level.name, 3, True) for level in read_task(generated[1]["data"])]


@pytest.mark.parametrize("generated", ["chain"], indirect=True)
def test_an_analysis_reads_the_labels_too(generated, tmp_path, no_pictures):
    model, options = generated
    analysis = analyze(AnalysisRequest(loops=2, out=tmp_path, **options))
    expected = [plain_loss(model, options["data"], loops) for loops in (1, 2)]
    assert analysis.geometry()["val_loss"][0] == pytest.approx(expected, abs=1e-5)
