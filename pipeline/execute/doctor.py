"""`looped doctor`: make a little data, and start pipeline.execute.checkup on the ranks that training would use."""

import io
import json
import random
import subprocess
import sys
from contextlib import ExitStack, redirect_stderr
from pathlib import Path
from tempfile import TemporaryDirectory

from tokenizers import Tokenizer, models, pre_tokenizers

from data_prep import Recipe, prepare
from looped_common.errors import UserError
from looped_common.processes import exit_at_once
from pipeline.execute.launch import Placement
from pipeline.train.worker import import_deepspeed

SEPARATOR = "<|endoftext|>"


def run_doctor(folder: Path, placement: Placement) -> None:
    with ExitStack() as stack:
        scratch = ""  # rank 0 tells the other nodes
        if not placement.node:
            folder.mkdir(parents=True, exist_ok=True)
            scratch = stack.enter_context(TemporaryDirectory(prefix=".doctor-", dir=folder, ignore_cleanup_errors=True))
            with redirect_stderr(io.StringIO()):
                make_up_data(Path(scratch), vocab_size=256, seq_len=64)
        environment = placement.environment() | {"WORKER": __name__}
        command = placement.command([str(Path(scratch, "data"))])
        if code := subprocess.run(command, env=environment, check=False).returncode:
            raise UserError(f"a check failed (exit code {code}); see above, and docs/clusters.md for the usual causes")


def make_up_data(folder: Path, vocab_size: int, seq_len: int, seed: int = 0, documents: int = 300) -> Path:
    """A data folder in which each word is followed by one of two others, so that there is something to learn."""
    folder.mkdir(parents=True, exist_ok=True)
    words, draw = [f"w{index}" for index in range(vocab_size - 1)], random.Random(seed)
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([SEPARATOR])
    tokenizer.save(str(folder / "tokenizer.json"))
    with (folder / "text.jsonl").open("w") as file:
        for _ in range(documents):
            index, text = draw.randrange(len(words)), []
            for _ in range(draw.randint(5, 40)):
                index = (index + draw.choice((1, 1, 2))) % len(words)
                text.append(words[index])
            print(json.dumps({"text": " ".join(text)}), file=file)
    source = {"input": [folder / "text.jsonl"], "tokenizer": folder / "tokenizer.json", "encoder": "tokenizers"}
    prepare(Recipe.model_validate(source | {"out": folder / "data", "seq_len": seq_len, "val_fraction": 0.1}), 1)
    return folder / "data"


if __name__ == "__main__":  # on each rank
    import_deepspeed()
    from pipeline.execute.checkup import run_checks

    exit_at_once(run_checks(Path(sys.argv[1])))
