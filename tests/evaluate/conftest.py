import json
import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from data_prep import Recipe, prepare
from tests.evaluate.samples import EOS, VOCABULARY, sentence, write_tasks
from tests.tiny import tiny_model


@pytest.fixture(scope="session")
def tokenizer_file(tmp_path_factory):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=[EOS], initial_alphabet=alphabet, show_progress=False
    )
    rng = random.Random(0)
    tokenizer.train_from_iterator([f"Question: {sentence(rng, 30)} Answer:" for _ in range(50)], trainer)
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    tokenizer.save(str(path))
    return path


@pytest.fixture(scope="session")
def save_model(tmp_path_factory, tokenizer_file):
    def save(folder=None, lineage=None, **settings):
        folder = folder or tmp_path_factory.mktemp("model")
        model = tiny_model(vocab_size=VOCABULARY, **settings)
        model.save(folder, tokenizer=tokenizer_file, eos_token=EOS, lineage=lineage or {"step": 7})
        return folder

    return save


@pytest.fixture(scope="session")
def model_folder(save_model):
    return save_model(history="channel")


@pytest.fixture(scope="session")
def shards(tmp_path_factory, tokenizer_file):
    folder, rng = tmp_path_factory.mktemp("shards"), random.Random(1)
    text = folder / "text.jsonl"
    text.write_text("".join(json.dumps({"text": sentence(rng, 40)}) + "\n" for _ in range(40)))
    settings = {"tokenizer": str(tokenizer_file), "eos_token": EOS, "seq_len": 32, "val_fraction": 0.3}
    prepare(Recipe(input=[str(text)], out=folder / "data", **settings), workers=1)
    return folder / "data"


@pytest.fixture(scope="session")
def task_data(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("tasks"))
