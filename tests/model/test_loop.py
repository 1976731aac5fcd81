"""What must hold of the loop, whatever the scheme."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from pipeline.model import MAX_LOOPS, Context, ModelError, Site
from tests.tiny import SCHEMES, random_ids, tiny_model

every_scheme = pytest.mark.parametrize("settings", SCHEMES.values(), ids=SCHEMES)


def gradients(model, state, ids):
    logits = model.lm_head(model.read_out(model.unroll(state)))
    loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    return torch.autograd.grad(loss, dict(model.named_parameters()), materialize_grads=True)


@every_scheme
@torch.no_grad()
def test_a_token_changes_only_later_logits_of_its_own_row(settings):
    model, ids = tiny_model(**settings), random_ids()
    changed = ids.clone()
    changed[0, 7] = (ids[0, 7] + 1) % model.config.vocab_size
    differs = (model(ids).logits != model(changed).logits).any(-1)
    assert differs.tolist() == [[False] * 7 + [True] * 5, [False] * 12]


@every_scheme
def test_recomputation_leaves_gradients_unchanged(settings):
    model, ids, found = tiny_model(**settings).train(), random_ids(), {}
    for mode in ("none", "loop", "block"):
        model.recompute = mode
        torch.manual_seed(0)
        found[mode] = gradients(model, model.embed(ids), ids)
    assert_close(found["loop"], found["none"], atol=0, rtol=0)
    assert_close(found["block"], found["none"], atol=0, rtol=0)


def test_recomputation_keeps_fewer_activations():
    model, kept = tiny_model(), {"none": [], "loop": [], "block": []}
    for mode, sizes in kept.items():
        model.recompute = mode
        with torch.autograd.graph.saved_tensors_hooks(lambda x, sizes=sizes: sizes.append(x.numel()), lambda x: x):
            model(random_ids())
    assert sum(kept["loop"]) < sum(kept["block"]) < sum(kept["none"]) / 5


@every_scheme
def test_truncated_backpropagation_treats_the_earlier_states_as_constants(settings):
    model, ids = tiny_model(**settings), random_ids()
    start = model.embed(ids, 5)
    with torch.no_grad():
        without_graph = model.unroll(start, 3)
    whole = model.unroll(model.embed(ids, 5), 3)
    cut = replace(whole, hidden=whole.hidden.detach(), earlier=tuple(state.detach() for state in whole.earlier))
    found = gradients(model, without_graph, ids)
    assert_close(found, gradients(model, cut, ids))
    if model.layout.prelude:
        assert found["prelude.0.mlp.up_proj.weight"].any() == (model.initial is not None)


@every_scheme
@torch.no_grad()
def test_a_sweep_equals_separate_passes(settings):
    model, ids = tiny_model(**settings), random_ids()
    states = list(model.sweep(ids, [5, 1, 3, 3]))
    assert [state.loop for state in states] == [1, 3, 5]
    for state in states:
        assert torch.equal(model.lm_head(model.read_out(state)), model(ids, state.loop).logits)


@pytest.mark.parametrize(("scheme", "core_loops"), [("history-channel", 5), ("loop_gate", 1 + 3 + 5)])
def test_a_sweep_unrolls_once_unless_time_conditioned(scheme, core_loops):
    model, sites = tiny_model(**SCHEMES[scheme]), []
    list(model.sweep(random_ids(), [1, 3, 5], Context(tap=lambda site, x, run: sites.append(site) or run(x))))
    assert len(sites) == 1 + 2 * core_loops
    assert list(model.sweep(random_ids(), [])) == []


def test_a_tap_sees_every_executed_block_in_order():
    model, sites = tiny_model(), []
    context = Context(tap=lambda site, x, run: sites.append(site) or run(x))
    model.read_out(model.unroll(model.embed(random_ids(), 2, context)))
    core = [Site("core", 0, 0, 1), Site("core", 1, 0, 2), Site("core", 0, 1, 3), Site("core", 1, 1, 4)]
    assert sites == [Site("prelude", 0, 0, 0), *core, Site("coda", 0, 2, 5)]


@every_scheme
@torch.no_grad()
def test_padding_and_batching_change_nothing(settings):
    model, ids = tiny_model(**settings), random_ids(batch=3)
    real = torch.ones_like(ids, dtype=torch.bool)
    real[0, :5] = real[1, -4:] = False
    logits = model(ids, attention_mask=real.long()).logits
    assert logits.isfinite().all()
    for row in range(3):
        assert_close(logits[row, real[row]], model(ids[row, real[row]][None]).logits[0], atol=5e-5, rtol=0)


class GrowingCache(dict):
    def update(self, site, keys, values):
        if site in self:
            keys, values = (torch.cat(pair, dim=2) for pair in zip(self[site], (keys, values), strict=True))
        self[site] = keys, values
        return keys, values


@pytest.mark.parametrize("scheme", ["i-h-adaln", "noise", "huginn"])
@torch.no_grad()
def test_a_cache_fed_in_pieces_changes_nothing(scheme):
    model, ids, cache, pieces = tiny_model(**SCHEMES[scheme]), random_ids(), GrowingCache(), []
    for positions in torch.arange(12).split([5, 1, 6]):
        state = model.embed(ids[:, positions], context=Context(positions=positions[None], cache=cache))
        pieces.append(model.lm_head(model.read_out(model.unroll(state))))
    assert_close(torch.cat(pieces, dim=1), model(ids).logits, atol=5e-5, rtol=0)


@pytest.mark.parametrize("loops", [0, -1, MAX_LOOPS + 1, 2.0, True, "21", [7, 14], range(1, 4)])
def test_a_bad_loop_count_is_refused(loops):
    with pytest.raises(ModelError, match="loops: a loop count is a whole number"):
        tiny_model()(random_ids(), loops)


@pytest.mark.parametrize("path", [(), (1, 0), (0.5, 0.5), "21", (1,) * (MAX_LOOPS + 1)])
def test_a_bad_path_is_refused(path):
    with pytest.raises(ModelError, match="loops: "):
        tiny_model().embed(random_ids(), path)


def test_a_time_conditioned_model_cannot_outrun_its_plan():
    model = tiny_model(time="loop_gate")
    with pytest.raises(ModelError, match="past the 2 loops planned"):
        model.unroll(model.embed(random_ids(), 2), 3)


def test_input_of_the_wrong_shape_is_refused():
    model, ids = tiny_model(), random_ids()
    for wrong in (ids[0], ids[:, :0]):
        with pytest.raises(ModelError, match=r"input_ids: .*\[batch, length\]"):
            model(wrong)
    with pytest.raises(ModelError, match=r"attention_mask: .*\[2, 12\], not \[2, 11\]"):
        model(ids, attention_mask=torch.ones(2, 11))
