import csv

import pytest
import torch

from data_prep import IGNORE, Recipe, load_tokenizer, prepare, read_manifest, read_task
from looped_common.errors import UserError
from pipeline.analyze.lens import LensRequest, look
from pipeline.model.registry import load_plugin
from tests.convert.samples import byte_model, looped, save
from tests.tiny import FIELD, RECENT, SCHEMES, tiny_model

TIMED = """
from pipeline.extend import *

@VARIANTS.add("timed")
class Timed(Variant):
    is_time_conditioned = True

    def first_carry(self, state):
        return state.hidden * state.clock[1]

    def loop(self, x, state, core):
        return core(x + state.carry)
"""


@pytest.mark.parametrize("scheme", ["history-channel", "i-h-adaln", "loopformer", "huginn", "ouro", "lanes"])
@torch.no_grad()
def test_each_cell_is_the_models_own_output(scheme, tmp_path):
    model = byte_model(**(SCHEMES | FIELD | RECENT)[scheme], tie_word_embeddings=False)
    found, _ = look(LensRequest(model=save(model, tmp_path), prompt="a cat", loops=5))
    ids = load_tokenizer(tmp_path).encode("a cat", add_special_tokens=False).ids
    p = {loops: model(torch.tensor([ids]), loops).logits[0].softmax(-1) for loops in range(1, 6)}
    assert [(each.position, each.loops) for each in found] == [(at, loops) for at in range(5) for loops in p]
    for each in found:
        own = p[each.loops][each.position]
        assert (each.top_id, each.top_probability) == pytest.approx((own.argmax().item(), own.max().item()), abs=1e-6)
        if each.position < 4:
            assert each.target_rank == own.argsort(descending=True).tolist().index(ids[each.position + 1]) + 1
        if each.loops > 1:
            assert each.kl == pytest.approx(float(own @ (own / p[each.loops - 1][each.position]).log()), abs=1e-5)
    assert found[0].kl is None and found[-1].target_rank is None


def test_any_script_is_readable_and_markup_stays_text(tmp_path):
    model = save(byte_model(), tmp_path / "model")
    printed = looped("lens", model, "--prompt", "=水é$\x1b\r[b]", "--loops=2", "--out", tmp_path).stdout
    with (tmp_path / "lens.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 2 * 12 and rows[16]["token"] == "'\r"
    assert list(rows[0])[:5] == ["position", "token", "loops", "top_id", "top_token"]
    assert [row["token"] for row in rows[:12:2]] == ["'=", "水 (1/3)", "水 (2/3)", "水 (3/3)", "é (1/2)", "é (2/2)"]
    assert "水 (2/3)" in printed and "\x1b" not in printed and "\N{REPLACEMENT CHARACTER}" not in printed
    assert (tmp_path / "lens.png").read_bytes().startswith(b"\x89PNG")


@torch.no_grad()
def test_a_carry_that_starts_from_the_planned_loops_is_made_for_each_count(tmp_path):
    (tmp_path / "idea.py").write_text(TIMED)
    model = byte_model(variant="timed", plugins=[load_plugin(tmp_path / "idea.py")])
    found, _ = look(LensRequest(model=save(model, tmp_path / "model"), prompt="!", loops=3, trust_code=True))
    expected = [model(torch.tensor([[0]]), loops).logits.softmax(-1).max().item() for loops in (1, 2, 3)]
    assert [each.top_probability for each in found] == pytest.approx(expected, abs=1e-6)


@torch.no_grad()
def test_an_item_of_a_generated_task_has_its_labels_ranked(tmp_path):
    generator = {"name": "chain", "steps": 3, "test_steps": 4, "items": 100, "test_items": 40}
    prepare(Recipe(generator=generator, out=(data := tmp_path / "data"), val_fraction=0.1))
    manifest, level = read_manifest(data), next(each for each in read_task(data) if each.difficulty == 3)
    model = tiny_model(vocab_size=manifest.vocab_size)
    model.save(tmp_path / "model", data, manifest.eos_token)
    found, _ = look(LensRequest(model=tmp_path / "model", data=data, item=1))
    ranked = {
        each.position: (each.target_id, each.target_rank) for each in found if each.loops == 4 and each.target_rank
    }
    order = model(torch.from_numpy(level.inputs[1:2])).logits[0].argsort(descending=True).tolist()
    labels = enumerate(level.labels[1].tolist())
    assert ranked == {at: (label, order[at].index(label) + 1) for at, label in labels if label != IGNORE}
    for wrong, message in [({"difficulty": 9}, "choose from"), ({"item": 999}, "--item"), ({"prompt": "a"}, "either")]:
        with pytest.raises(UserError, match=message):
            look(LensRequest(model=tmp_path / "model", data=data, **wrong))
