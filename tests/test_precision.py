"""Logits are never rounded to bf16, and no check depends on the site's precision settings."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from pipeline import TextGenerator, load_model
from pipeline.analyze import AnalysisRequest, analyze
from pipeline.evaluate import EvalRequest, evaluate
from pipeline.train.fused import find_difference
from pipeline.train.reference import read_split
from tests.convert.samples import byte_model, exported, load, save
from tests.shards import EOS, make_data
from tests.tiny import random_ids, tiny_model


def near_17(model):
    """Every logit is 17, but for token 5's, which is 17.03. In bf16 the two are the same number."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        model.embed_tokens.weight.fill_(1), model.norm.weight.fill_(1)
        model.lm_head.weight[:, 0], model.lm_head.weight[5, 1] = 17, 1 / 32
    return model


def test_scores_choices_and_exports_under_bf16_tell_17_from_17_03(tmp_path):
    data, model = make_data(tmp_path), near_17(tiny_model(tie_word_embeddings=False))
    model.save(tmp_path / "model", data / "tokenizer.json", EOS)
    targets = read_split(data, "val")[:4, 1:].flatten()
    logits = 17 + (torch.arange(97) == 5).double() / 32
    expected = pytest.approx(F.cross_entropy(logits.expand(len(targets), -1), targets).item(), abs=1e-5)
    assert torch.tensor(97).log().item() != expected

    options = {"model": tmp_path / "model", "data": data, "loops": 1, "sequences": 4, "precision": "bf16"}
    assert evaluate(EvalRequest(out=tmp_path / "eval", **options))[0].value == expected
    assert analyze(AnalysisRequest(out=tmp_path / "analysis", **options)).geometry()["val_loss"][0, 0] == expected
    generator = TextGenerator(tmp_path / "model", device="cpu", precision="bf16")
    assert generator.generate("w1", max_new_tokens=2).token_ids == [5, 5]
    export = load(exported(near_17(byte_model(tie_word_embeddings=False)), tmp_path / "other"), dtype=torch.bfloat16)
    assert export(random_ids()).logits.argmax(-1).unique().tolist() == [5]


class TF32(TorchDispatchMode):
    """Rounds the inputs of every fp32 product to ten bits, as a GPU does in most container images."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in ("mm", "bmm", "addmm") and args[0].dtype == torch.float32:
            args = [((each.contiguous().view(torch.int32) + 2**12) & -(2**13)).view(torch.float32) for each in args]
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("settings", [{}, {"time": "adaln", "initial": "dense"}])
def test_tf32_changes_neither_the_probe_nor_the_check_of_the_fused_block(settings, tmp_path):
    model = byte_model(**settings)
    save(model, tmp_path / "exact")
    exact = model(random_ids()).logits
    with TF32():
        assert (model(random_ids()).logits - exact).abs().max() > 1e-3
        assert find_difference(model) is None
        load_model(tmp_path / "exact")
        save(model, tmp_path / "rounded")
    load_model(tmp_path / "rounded")
