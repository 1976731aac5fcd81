"""A small data folder of made-up text, and a config that trains on it."""

from looped_common.settings import merge
from pipeline.execute.doctor import SEPARATOR, make_up_data
from tests.tiny import WIDTHS

EOS = SEPARATOR


def make_data(folder, seed=0, documents=300, seq_len=16):
    return make_up_data(folder, WIDTHS["vocab_size"], seq_len, seed, documents)


def tiny_run(data, folder=None, **changes):
    """A training config as a dict. Keys in `changes` are dotted."""
    base = {
        "model": {"family": "qwen", "layout": "1+2x4+1", **WIDTHS},
        "data": {"path": str(data)},
        "train": {"steps": 6, "global_batch": 6, "micro_batch": 6, "validate_sequences": 5},
        "optim": {"lr": 3e-3, "clip": 0.25, "warmup": 0.3, "decay": 0.5},
        **({"run": {"dir": str(folder)}} if folder else {}),
    }
    return merge(base, changes)
