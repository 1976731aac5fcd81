"""Blends of sources, targets apart from inputs, and attention within documents."""

import random
import threading

import numpy as np
import pytest
import torch

from data_prep import IGNORE
from looped_common.errors import UserError
from pipeline.execute.doctor import make_up_data
from pipeline.runtime.devices import Ranks
from pipeline.train.batches import BatchShape, Stream
from pipeline.train.config import build_config
from pipeline.train.draws import Blend, Paths
from pipeline.train.job import _continued, preflight
from pipeline.train.loop import _fetch_shards
from pipeline.train.objectives import measure
from pipeline.train.settings import DataSettings
from tests.data_prep.file_server import FileServer
from tests.model.test_against_transformers import unrolled
from tests.shards import make_answers, make_data, tiny_run
from tests.tiny import tiny_model


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    make_answers(folder := make_data(tmp_path_factory.mktemp("mixtures")))
    return folder


def config_of(data, mix, /, **changes):
    mix = {str(data.parent / name): weight for name, weight in mix.items()}
    return build_config([tiny_run(data, data.parent / "run", **changes), {"data.mix": mix}], "test")


@pytest.mark.parametrize("seed", range(12))
def test_shares_are_met_all_along_the_stream(seed):
    draw = random.Random(seed)
    weights = [draw.randint(1, 99) / 100 for _ in range(2 + seed % 4)]
    blend, start = Blend(weights), draw.choice((0, 10**15))
    drawn = np.array([blend.source_at(start + offset) for offset in range(1500)])
    for source, weight in enumerate(weights):
        counts = np.cumsum([0, *(drawn == source)])
        assert blend.count(source, start + 1500) - blend.count(source, start) == counts[-1]
        ahead = counts - np.arange(1501) * weight / sum(weights)
        assert np.ptp(ahead) <= (1 if len(weights) == 2 else 2 - 1 / (len(weights) - 1)) + 1e-9  # in any stretch
        assert start or abs(ahead).max() < 1


def test_each_source_is_gone_through_before_any_of_it_repeats(data):
    stream = Stream.open(config_of(data, {"data": 3, "answers": 1}).data)
    size = stream.sources[1].manifest.sequences("train")
    places = [stream.locate(position, 42) for position in range(4 * size)]
    assert sorted(index for source, index in places if source == 1) == list(range(size))


@pytest.mark.parametrize("micro_batch", [1, 6])
def test_the_loss_is_transformers_on_each_example_alone(data, micro_batch):
    config, model = config_of(data, {"data": 1, "answers": 1}, data={"mask_documents": True}), tiny_model()
    shape, stock = BatchShape(1, micro_batch, 6 // micro_batch), unrolled(model, 4)[0]
    (batches,) = Stream.open(config.data).batches(shape, 42, Ranks(0, 1, torch.device("cpu")), range(1, 2))
    targets = sum((batch.labels != IGNORE).sum() for batch in batches)
    ours = sum(measure(model, config.objective(), batch, Paths(4), targets)["loss"] for batch in batches)

    total = examples = 0
    for inputs, labels, documents in (row for batch in batches for row in zip(*batch[:3], strict=True)):
        for own in (documents == number for number in documents.unique()):
            if count := (labels[own] != IGNORE).sum():
                assert torch.equal(*(each[labels[own][:-1] != IGNORE] for each in (labels[own][:-1], inputs[own][1:])))
                unshifted = labels[own].roll(1)[None]
                total, examples = total + count * stock(inputs[own][None], labels=unshifted).loss, examples + 1
    assert examples > 6
    assert ours.item() == pytest.approx((total / targets).item(), abs=1e-5)


def test_repeats_are_allowed_source_by_source(data):
    def check(allowed):
        preflight(config_of(data, {"data": 1, "answers": 9}, train={"steps": 40, "allow_repeats": allowed}), 1)

    check(["answers"])
    for allowed in (False, ["data"]):
        with pytest.raises(UserError, match=r"answers: has \d+ training sequences.*need 216.*\[answers\]"):
            check(allowed)
    with pytest.raises(UserError, match="'maths' is not one of answers, data"):
        check(["maths"])


def test_sources_must_share_a_length_and_a_tokenizer(data, tmp_path):
    for name, vocab_size, seq_len, fault in (("a", 97, 32, "one seq_len"), ("b", 90, 16, "different tokenizers")):
        other = make_up_data(tmp_path / name, vocab_size, seq_len).rename(tmp_path / f"{name}-data")
        with pytest.raises(UserError, match=fault):
            preflight(config_of(data, {"data": 1, str(other): 1}), 1)


def test_a_fork_onto_another_folder_remembers_how_far_the_first_was_read(data):
    job = preflight(build_config([tiny_run(data)], "test"), 1)
    stream = _continued(job, {"step": 5, "sequences_taken": {"the first": 30}})
    assert stream.taken(36) == {"the first": 30, job.manifest.fingerprint: 36}


@pytest.fixture
def remote(data, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with FileServer(data) as server:
        yield server, Stream.open(DataSettings(path=server.url, cache=str(tmp_path))).sources


def test_a_run_that_has_its_shards_never_asks_the_url_again(remote):
    server, (source,) = remote
    source.reader("train")
    server.fault = lambda name, attempt: 403
    assert len(source.reader("val")) == source.manifest.sequences("val")


@pytest.mark.parametrize("stops", [False, True])
def test_ranks_keep_meeting_while_shards_arrive_and_can_stop(remote, stops, monkeypatch):
    (server, sources), met = remote, threading.Event()
    monkeypatch.setattr("pipeline.train.loop._MEET_SECONDS", 0.01)
    server.fault = lambda name, attempt: None if met.wait(30) else 403
    assert _fetch_shards(sources, Ranks(0, 1, torch.device("cpu")), lambda: met.set() or stops) is not stops
    sources[0].reader("val")
