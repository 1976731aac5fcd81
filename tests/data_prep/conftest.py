import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from data_prep import Recipe
from tests.data_prep.helpers import EOS, SEQ_LEN, make_texts, write_jsonl


@pytest.fixture(scope="session")
def texts():
    return make_texts(200)


@pytest.fixture(scope="session")
def bpe(tmp_path_factory, texts):
    """A small byte-level BPE in GPT-2's style, which gigatoken accepts."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=450, special_tokens=[EOS], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([*texts, *["it's " * 50] * 20], trainer)
    path = tmp_path_factory.mktemp("bpe") / "tokenizer.json"
    tokenizer.save(str(path))
    return path


@pytest.fixture
def corpus(tmp_path, texts):
    return write_jsonl(tmp_path / "corpus.jsonl", texts)


@pytest.fixture
def recipe(tmp_path, corpus, bpe):
    """Makes recipes over the corpus: several tasks and several shards, unless keys say otherwise."""

    def make(out="out", **keys):
        defaults = {"seq_len": SEQ_LEN, "val_fraction": 0.2, "task_bytes": 12_000, "shard_bytes": 64_000}
        source = {} if "dataset" in keys else {"input": [corpus]}
        return Recipe(**{"tokenizer": bpe, "out": tmp_path / out} | defaults | source | keys)

    return make


@pytest.fixture(autouse=True)
def _spare_the_disk(monkeypatch):
    """No test here can cut the power, and waiting for the disk would be much of their time."""
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
