"""A small data folder of made-up text, and a config that trains on it."""

import json
import random

from data_prep import Recipe, prepare
from looped_common.settings import merge
from pipeline.execute.doctor import SEPARATOR, make_up_data
from tests.tiny import WIDTHS

EOS = SEPARATOR


def make_data(folder, seed=0, documents=300, seq_len=16):
    return make_up_data(folder, WIDTHS["vocab_size"], seq_len, seed, documents)


def tiny_run(data, /, folder=None, **changes):
    """A training config as a dict. Keys in `changes` are dotted."""
    base = {
        "model": {"family": "qwen", "layout": "1+2x4+1", **WIDTHS},
        "data": {"path": str(data)},
        "train": {"steps": 6, "global_batch": 6, "micro_batch": 6, "validate_sequences": 5},
        "optim": {"lr": 3e-3, "clip": 0.25, "warmup": 0.3, "decay": 0.5},
        **({"run": {"dir": str(folder)}} if folder else {}),
    }
    return merge(base, changes)


def make_answers(data, name="answers", examples=200):
    """Beside `data` and with its tokenizer, a folder of questions and answers of very unequal lengths."""
    draw, source = random.Random(0), data.parent / f"{name}.jsonl"

    def words(most):
        return " ".join(f"w{draw.randrange(90)}" for _ in range(draw.randint(1, most)))

    records = [{"q": words(7), "a": words(draw.choice((1, 8)))} for _ in range(examples)]
    source.write_text("".join(json.dumps(record) + "\n" for record in records))
    recipe = {"input": [source], "tokenizer": data / "tokenizer.json", "encoder": "tokenizers", "val_fraction": 0.1}
    recipe |= {"prompt_column": "q", "text_column": "a", "out": data.parent / name, "seq_len": 16}
    prepare(Recipe.model_validate(recipe), 1)
    return data.parent / name
