import math
from collections import Counter
from statistics import fmean

import numpy as np
import pytest
import torch
from pytest import approx

from pipeline.analyze import Analysis, AnalysisSettings
from pipeline.analyze.measure import CleanPass, measure_geometry, measure_responses
from pipeline.inference.batches import MicroBatch
from pipeline.model import Context
from tests.analyze import brute_force
from tests.analyze.helpers import analysed, first_sequences, rows
from tests.convert.samples import byte_model
from tests.tiny import FIELD, SCHEMES, random_ids, tiny_model

pytestmark = pytest.mark.usefixtures("no_pictures")

I_H_LG = {"initial": "channel", "history": "channel", "time": "loop_gate"}


@pytest.mark.parametrize(
    ("settings", "loops"),
    [
        ({"layout": "2x2"}, 6),
        ({"layout": "2+2x2+2", "family": "llama"}, 5),
        ({"layout": "1+2x2+1", **I_H_LG}, 6),
        ({"layout": "1+2x4+1", **I_H_LG}, 3),
        ({"layout": "1+2x2+1", "loop_norm": True, **I_H_LG}, 3),
        ({"layout": "2x2", "variant": "ouro"}, 3),
    ],
    ids=["BaseLoop", "CoreLoop", "I+H+LG", "short-of-K", "loop_norm", "Ouro"],
)
def test_every_value_matches_brute_force(settings, loops, data, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.analyze.measure.TOKENS_AT_ONCE", 48)  # uneven batches
    model, ids = byte_model(**settings), first_sequences(data, 4)
    out = analysed(model, data, tmp_path, loops=loops, sequences=4)

    geometry = rows(out / "geometry.csv")
    assert [row["loop"] for row in geometry] == list(range(1, loops + 1))
    for row, expected in zip(geometry, brute_force.geometry(model, ids, loops), strict=True):
        assert {key: row[key] for key in expected} == approx(expected, abs=1e-5)

    pairs = brute_force.interaction(model, ids, loops)
    found = {(row["source"], row["target"]): (row["c"], row["response"]) for row in rows(out / "interaction.csv")}
    assert list(found) == list(pairs)
    assert np.array(list(found.values())) == approx(np.array(list(pairs.values())), abs=1e-5)


def test_summaries_weigh_every_core_pair_beyond_the_horizon_equally(data, tmp_path):
    model = byte_model(layout="1+2x2+1", **I_H_LG)
    out = analysed(model, data, tmp_path, loops=6, sequences=3, lags=(1, 3))
    pairs = brute_force.interaction(model, first_sequences(data, 3), 6)
    # Blocks 5 to 12 are loops 3 to 6.
    beyond = {(i - 5, j - 5): values for (i, j), values in pairs.items() if i >= 5 and j <= 12}

    def mean(lags, layers=None):
        chosen = [v for (i, j), v in beyond.items() if j // 2 - i // 2 in lags and layers in (None, (i % 2, j % 2))]
        return approx((len(chosen), *map(fmean, zip(*chosen, strict=True))), abs=1e-5)

    def values(name):
        return [(row["pairs"], row["c"], row["response"]) for row in rows(out / name)]

    assert values("lags.csv") == [mean([lag]) for lag in range(4)]
    assert values("summary.csv") == [mean([1, 3])]
    assert values("pairings.csv") == [mean([1, 3], (a, b)) for a in range(2) for b in range(2)]


@pytest.mark.parametrize("scheme", SCHEMES | FIELD)
@torch.no_grad()
def test_restarting_equals_a_whole_pass_for_every_scheme(scheme):
    model, ids = tiny_model(**(SCHEMES | FIELD)[scheme]), random_ids(length=6)

    def updates(skip):
        found = []

        def tap(site, x, run):
            y = x if site.depth == skip else run(x)
            found.append(y - x)
            return y

        model.read_out(model.unroll(model.embed(ids, 4, Context(tap=tap))))
        return torch.stack(found, dim=1)

    clean = updates(None)
    expected = torch.stack([(updates(i) - clean).norm(dim=-1).mean(-1) for i in range(clean.shape[1])], dim=1)
    torch.testing.assert_close(
        measure_responses(CleanPass(model, MicroBatch.of_text(ids), 4), lambda pairs: None), expected.triu(1)
    )


@torch.no_grad()
def test_interventions_run_one_block_a_pair_and_no_logits():
    model, calls = tiny_model(), Counter()
    clean = CleanPass(model, MicroBatch.of_text(random_ids()), 5)
    for module in (*model.blocks, model.lm_head):
        module.register_forward_hook(lambda module, *_: calls.update([module is model.lm_head]))
    measure_responses(clean, lambda pairs: None)
    assert calls == {False: 12 * 11 // 2}


def test_a_block_that_does_nothing_has_zero_interaction_both_ways(data, tmp_path, capsys):
    model = byte_model(layout="3x2")
    for matrix in (model.core[1].self_attn.o_proj, model.core[1].mlp.down_proj):
        matrix.weight.data.zero_()
    out = analysed(model, data, tmp_path, loops=4, sequences=3)
    for row in rows(out / "interaction.csv"):
        values = [row[key] for key in ("c", "c_low", "c_high", "response")]
        assert values == [0] * 4 if 1 in (row["source"] % 3, row["target"] % 3) else min(values) > 0
    assert "blocks 1, 4, 7, 10 never change their input" in capsys.readouterr().err


def test_updates_that_drown_in_the_states_rounding_are_reported(data, tmp_path, capsys):
    model = byte_model(layout="2x2", initial="channel")
    model.initial.a.data = torch.full((32,), 100.0)
    analysed(model, data, tmp_path, loops=3, sequences=2)
    assert "blocks 4–5 change their input by under 0.0001 of its size" in capsys.readouterr().err


def test_the_papers_layout_has_the_papers_pairs(data, tmp_path):
    out = analysed(byte_model(layout="4x7"), data, tmp_path, loops=21, sequences=1)
    expected = {0: 84, **{lag: 16 * (14 - lag) for lag in range(1, 14)}}
    assert {row["lag"]: row["pairs"] for row in rows(out / "lags.csv")} == expected
    pairs = rows(out / "interaction.csv")
    assert len(pairs) == 84 * 83 // 2
    assert Counter(row["lag"] for row in pairs if row["source"] >= 28) == expected
    assert all(row["beyond_horizon"] == (row["source"] >= 28) for row in pairs)
    assert [row["pairs"] for row in rows(out / "pairings.csv")] == [13 + 12 + 11 + 10 + 9 + 8] * 16


def test_the_assumptions_are_settings(data, tmp_path):
    model = byte_model(layout="2x2")
    out = analysed(model, data, tmp_path, loops=3, sequences=2, angle_unit="radians", variance_ratio="tokens")
    states, _, _ = brute_force.run(model, first_sequences(data, 2), 3)
    last = rows(out / "geometry.csv")[-1]
    assert last["angular_distance"] == approx(
        torch.cosine_similarity(*states[2:], dim=-1).acos().mean().item(), abs=1e-5
    )
    assert last["normalized_variance"] == approx((states[3].var(-1) / states[2].var(-1)).mean().item(), abs=1e-5)


def test_a_tiny_angle_is_not_lost_to_rounding():
    before, after = torch.tensor([[[1.0, 0.0]]]), torch.tensor([[[1.0, 1e-9]]])
    assert measure_geometry(MicroBatch.of_text(random_ids(1, 1)), [before, after], after)["angle"].item() == approx(
        1e-9
    )


def test_intervals_cover_the_truth_at_their_stated_rate():
    draw, trials, covered = np.random.default_rng(0), 400, 0
    record = {"sequences": 49, "loops": 2, "model_config": {"layout": "1x1"}}
    for trial in range(trials):
        # Numerator and denominator move together, so resampling them apart would give far wider intervals.
        norms = draw.uniform(1, 3, (49, 2))
        response = np.zeros((49, 2, 2))
        response[:, 0, 1] = 0.5 * norms[:, 1] + draw.normal(0, 0.05, 49)
        settings = AnalysisSettings(confidence=0.8, resamples=300, seed=trial)
        analysis = Analysis(record, {"response": response, "update_norm": norms}, settings)
        _, low, high = analysis.estimate(analysis.interaction(0)["c"][:, 1])
        covered += low <= 0.5 <= high
    assert covered / trials == approx(0.8, abs=3 * math.sqrt(0.8 * 0.2 / trials))
