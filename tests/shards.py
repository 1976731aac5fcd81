"""A small data folder of made-up text with some structure to learn."""

import json
import random

from tokenizers import Tokenizer, models, pre_tokenizers

from data_prep import Recipe, prepare
from tests.tiny import WIDTHS

EOS = "<|endoftext|>"


def make_data(folder, seed=0, documents=300, seq_len=16):
    folder.mkdir(parents=True, exist_ok=True)
    words = [f"w{index}" for index in range(WIDTHS["vocab_size"] - 1)]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([EOS])
    tokenizer.save(str(folder / "tokenizer.json"))
    draw = random.Random(seed)
    with (folder / "text.jsonl").open("w") as file:
        for _ in range(documents):
            index, text = draw.randrange(len(words)), []
            for _ in range(draw.randint(5, 40)):
                index = (index + draw.choice((1, 1, 2))) % len(words)
                text.append(words[index])
            print(json.dumps({"text": " ".join(text)}), file=file)
    source = {"input": [folder / "text.jsonl"], "tokenizer": folder / "tokenizer.json", "encoder": "tokenizers"}
    prepare(Recipe(**source, out=folder / "data", seq_len=seq_len, val_fraction=0.1), workers=1)
    return folder / "data"


def tiny_run(data, folder=None, **changes):
    """A training config as a dict. Keys in `changes` are dotted."""
    return {
        "model": {"family": "qwen", "layout": "1+2x4+1", **WIDTHS},
        "data": {"path": str(data)},
        "train": {"steps": 6, "global_batch": 6, "micro_batch": 6, "validate_sequences": 5},
        "optim": {"lr": 3e-3, "clip": 0.25, "warmup": 0.3, "decay": 0.5},
        **({"run": {"dir": str(folder)}} if folder else {}),
        **changes,
    }
