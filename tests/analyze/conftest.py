import json
import random

import pytest

from data_prep import Recipe, prepare
from tests.convert.samples import EOS, write_byte_tokenizer


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """About twenty validation sequences of 16 bytes."""
    root, draw = tmp_path_factory.mktemp("data"), random.Random(0)
    texts = ["".join(draw.choices("abcdefghij klmnop", k=31)) for _ in range(24)]
    (root / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    tokenizer = str(write_byte_tokenizer(root / "tokenizer.json"))
    settings = {"eos_token": EOS, "seq_len": 16, "val_fraction": 0.5, "encoder": "tokenizers"}
    prepare(Recipe(input=root / "text.jsonl", tokenizer=tokenizer, out=root / "data", **settings), workers=1)
    return root / "data"
