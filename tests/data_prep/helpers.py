"""Corpora, and an oracle that shares no code with data_prep."""

import io
import json
import random
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer

EOS = "<|endoftext|>"
SEQ_LEN = 32
_SENTENCE = (
    "the loop reads its own state again and again until depth becomes time while Zoë's naïve café sells 42 or 2048 "
    'tokens, "quoted" back\\slash 日本語 привет 🙂 line\nbreak tab\tstop end.'
)
_WORDS = _SENTENCE.split(" ")


def make_texts(count, seed=0):
    rng = random.Random(seed)
    return [f"Note {seed}.{number}: " + " ".join(rng.choices(_WORDS, k=rng.randint(3, 60))) for number in range(count)]


def jsonl(texts, key="text", **options):
    return "".join(json.dumps({key: text}, **options) + "\n" for text in texts)


def write_jsonl(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(jsonl(texts))
    return path


def parquet_bytes(columns, **options):
    sink = io.BytesIO()
    pq.write_table(pa.table(columns), sink, **options)
    return sink.getvalue()


def shard_bytes(folder):
    shards = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.glob("*/*.tar")}
    assert shards
    return shards


def all_bytes(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def read_with_tarfile(folder, split):
    sequences = []
    for path in sorted((folder / split).glob("*.tar")):
        with tarfile.open(path) as archive:
            sequences += [np.load(io.BytesIO(archive.extractfile(member).read())).tolist() for member in archive]
    return sequences


def oracle_ids(tokenizer_path, texts):
    tokenizer = Tokenizer.from_file(str(tokenizer_path))
    tokenizer.encode_special_tokens = True
    encodings = tokenizer.encode_batch_fast([text for text in texts if text], add_special_tokens=False)
    return [[*encoding.ids, tokenizer.token_to_id(EOS)] for encoding in encodings]


def assert_holds(folder, tokenizer_path, texts):
    """Each document is in one split, whole and in order, and the manifest's counts are the true ones."""
    manifest = json.loads((folder / "manifest.json").read_text())
    streams = {split: [id_ for row in read_with_tarfile(folder, split) for id_ in row] for split in ("train", "val")}
    expected = {split: [] for split in streams}
    documents = oracle_ids(tokenizer_path, texts)
    for ids in documents:
        rest = {
            split: stream[len(expected[split]) : len(expected[split]) + len(ids)] for split, stream in streams.items()
        }
        # A document in a dropped tail shows in neither stream, so go by the longest match, then by the room left.
        fits = [split for split in streams if rest[split] == ids[: len(rest[split])]]
        fits = [split for split in fits if len(expected[split]) + len(ids) <= manifest[split]["tokens"]]
        assert fits, f"no split goes on with {ids[:10]}"
        expected[max(fits, key=lambda split: len(rest[split]))] += ids
    for split, stream in streams.items():
        dropped = len(expected[split]) % manifest["seq_len"]
        assert stream == expected[split][: len(expected[split]) - dropped]
        assert (manifest[split]["tokens"], manifest[split]["dropped_tokens"]) == (len(expected[split]), dropped)
    assert manifest["documents"]["kept"] == len(documents)
    assert manifest["documents"]["empty"] == len(texts) - len(documents)
