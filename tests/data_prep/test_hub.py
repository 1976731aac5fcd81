"""Hub data sets and tokenizers, against a local server."""

import collections
import gzip
import hashlib
import json
import shutil
import time
from unittest.mock import patch

import pytest
from huggingface_hub import constants

from data_prep import fetch, finish, prepare, prepare_part
from data_prep.tasks import TaskRunner
from looped_common.errors import UserError
from tests.data_prep.helpers import EOS, SEQ_LEN, all_bytes, assert_holds, jsonl, make_texts, parquet_bytes, shard_bytes
from tests.data_prep.hub_server import Hub

TEXTS = {f"data/crawl-{n // 2}/{n}.parquet": make_texts(60, seed=n) for n in range(6)}
FILES = {
    name: parquet_bytes({"url": [t[::-1] for t in texts], "text": texts, "score": range(60)}, row_group_size=20)
    for name, texts in TEXTS.items()
}
CARD = {
    "configs": [
        {"config_name": "default", "data_files": [{"split": "train", "path": "data/*/*"}]},
        {"config_name": "first", "data_files": [{"split": "train", "path": "data/crawl-0/*"}]},
    ]
}


@pytest.fixture
def waits(monkeypatch):
    """Back-off is recorded, not sat through."""
    seconds = []
    monkeypatch.setattr(time, "sleep", seconds.append)
    return seconds


@pytest.fixture
def hub(monkeypatch, tmp_path, bpe, waits):
    server = Hub()
    server.publish("lab/web", FILES | {"README.md": b"# web"}, CARD)
    server.publish(
        "lab/model",
        {"tokenizer.json": bpe.read_bytes(), "tokenizer_config.json": json.dumps({"eos_token": EOS}).encode()},
    )
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_TOKEN", "made-up-token")
    yield server
    server.close()


@pytest.fixture
def web(recipe, hub, tmp_path):
    def make(out="out", **keys):
        return recipe(
            out, **{"dataset": "lab/web", "tokenizer": "lab/model", "downloads": tmp_path / f"{out}-raw"} | keys
        )

    return make


def test_each_file_is_fetched_in_a_few_requests(web, hub, bpe):
    manifest = prepare(web())
    assert_holds(web().out, bpe, [text for texts in TEXTS.values() for text in texts])
    assert manifest.revision == hub.commits["lab/web", "main"][0]
    assert manifest.tokenizer.revision == hub.commits["lab/model", "main"][0]
    for name in FILES:  # the Hub allows only so many
        assert sum(path.endswith(name) and "/resolve/" in path for _, path, _ in hub.requests) <= 2


def test_budget_fetches_few_files_and_packs_offline(web, hub, bpe, tmp_path):
    made = web(tokens=3500)
    fetch(made)
    fetched = list(dict.fromkeys(name for name, _, _ in hub.served if name in FILES))
    assert len({name.split("/")[1] for name in fetched}) == len(fetched) == 2
    shutil.rmtree(tmp_path / "cache")
    hub.requests.clear()
    for part in range(2):
        prepare_part(made, part, 2)
    manifest = finish(made)
    assert prepare(made) == manifest and not hub.requests
    assert manifest.sequences("train") * SEQ_LEN >= 3500
    assert_holds(made.out, bpe, [text for name in fetched for text in TEXTS[name]][: manifest.documents.read])


def test_parts_before_fetch_are_refused(web, hub):
    with pytest.raises(UserError, match="looped data fetch"):
        prepare_part(web(), 0, 2)
    assert not hub.requests


@pytest.mark.parametrize("in_parts", [False, True])
def test_shortfall_after_parts_asks_for_another_fetch(web, monkeypatch, in_parts):
    prepare(web("right", tokens=6000))
    monkeypatch.setattr("data_prep.plan._MARGIN", 0.5)
    made = web(tokens=6000)
    fetch(made)
    prepare_part(made, 0, 1)
    with pytest.raises(UserError, match="fall short of the budget"):
        finish(made)
    if in_parts:
        monkeypatch.setattr("data_prep.plan._MARGIN", 1.5)
        fetch(made)
        prepare_part(made, 0, 1)
        with patch.object(TaskRunner, "run", side_effect=AssertionError("the parts left work undone")):
            finish(made)
    else:
        prepare(made)
    assert all_bytes(made.out) == all_bytes(web("right").out)


def test_429_500_and_half_a_file_end_in_the_same_bytes(web, hub, waits, tmp_path):
    prepare(web("calm", subset="first"))
    shutil.rmtree(tmp_path / "cache")
    seen = collections.Counter()

    def fault(method, path):
        seen[method, path] += 1
        return {1: 429, 2: 500, 3: "half", 6: "half", 7: 503}.get(seen[method, path])

    hub.fault = fault
    prepare(web("stormy", subset="first"))
    assert all_bytes(web("stormy").out) == all_bytes(web("calm").out)
    assert 7 in waits  # the server's Retry-After


def test_interrupted_fetch_goes_on_at_the_pinned_revision(web, hub):
    prepare(web("calm"))
    hub.served.clear()
    last = [*FILES][2]
    hub.fault = lambda method, path: 503 if path.endswith(last) else None
    with pytest.raises(UserError, match=r"keeps failing \(HTTP 503\)"):
        fetch(web())
    before, hub.served, hub.fault = hub.served, [], lambda method, path: None
    hub.publish("lab/web", {"data/new/0.parquet": parquet_bytes({"text": ["moved on"]})}, CARD)
    prepare(web())
    assert all_bytes(web().out) == all_bytes(web("calm").out)
    assert before and not set(before) & set(hub.served)


@pytest.mark.parametrize("loses_copy", [False, True])
def test_mended_input_keeps_the_pinned_tokenizer(recipe, hub, bpe, corpus, texts, loses_copy):
    made = recipe(tokenizer="lab/model")
    prepare_part(made, 0, 2)
    moved_on = json.loads(bpe.read_text())
    del moved_on["model"]["merges"][20:]
    hub.publish("lab/model", {"tokenizer.json": json.dumps(moved_on).encode()})
    corpus.touch()
    if loses_copy:
        (made.out / "tokenizer.json").unlink()
    prepare(made)
    assert_holds(made.out, bpe, texts)


@pytest.mark.parametrize("status", [None, 404], ids=["the Hub", "a mirror"])
def test_a_chat_template_is_fetched_with_the_tokenizer(recipe, hub, bpe, tmp_path, status):
    config = {"eos_token": EOS, "chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}"}
    hub.publish("lab/chat", {"tokenizer.json": bpe.read_bytes(), "tokenizer_config.json": json.dumps(config).encode()})
    hub.fault = lambda method, path: status if path.endswith(".jinja") else None
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": " again"}]
    (tmp_path / "chats.jsonl").write_text(jsonl([chat], "messages"))
    made = recipe(input=tmp_path / "chats.jsonl", messages_column="messages", tokenizer="lab/chat", val_fraction=0)
    assert prepare(made, workers=1).tokenizer.chat.template == config["chat_template"]


def test_storage_gets_no_token(web, hub):
    hub.storage = storage = Hub()
    try:
        storage.commits = hub.commits
        assert prepare(web(subset="first")).documents.kept == 120
    finally:
        storage.close()
    assert all("Authorization" in headers for _, path, headers in hub.requests if "/lab/" in path)
    assert storage.served and not any("Authorization" in headers for _, _, headers in storage.requests)


def test_downloads_are_shared_and_restored(web, hub, tmp_path):
    first, second = web("a", downloads=None), web("b", downloads=None)
    fetch(first)
    hub.served.clear()
    prepare(second)
    assert not hub.served
    shutil.rmtree(tmp_path / "downloads")
    with pytest.raises(UserError, match="looped data fetch"):
        prepare_part(first, 0, 1)
    prepare(first)
    assert shard_bytes(first.out) == shard_bytes(second.out)


@pytest.mark.parametrize("out", ["first", "another"])
def test_a_download_that_was_cut_short_is_fetched_again(web, hub, bpe, texts, tmp_path, out):
    hub.publish("lab/web", {"train.jsonl": jsonl(texts).encode()})
    fetch(web("first", downloads=None))
    next((tmp_path / "downloads").rglob("train.jsonl")).write_text(jsonl(texts[:150]))
    prepare(web(out, downloads=None))
    assert_holds(web(out).out, bpe, texts)


def test_only_one_format_of_a_split_is_read(web, hub, bpe, texts, capsys):
    files = {"a.parquet": parquet_bytes({"text": texts}), "a.jsonl": jsonl(texts).encode()}
    hub.publish("lab/web", files | {"LICENSE.txt": b"free", "urls.txt": b"none"})
    prepare(web())
    assert_holds(web().out, bpe, texts)
    assert "passing over 2 file(s)" in capsys.readouterr().err
    hub.publish("lab/odd", {"a.csv": b"text\none\n", "b.csv.gz": gzip.compress(b"text\ntwo\n"), "notes.txt": b"no"})
    prepare(web("odd", dataset="lab/odd", seq_len=2, val_fraction=0))
    assert_holds(web("odd").out, bpe, ["one", "two"])


def test_text_that_the_first_release_fetched_is_not_fetched_again(web, hub, bpe):
    made = web(subset="first")
    fetch(made)
    whole = made.downloads / "lab--web" / hub.commits["lab/web", "main"][0]
    whole.rename(f"{whole}-{hashlib.sha256(json.dumps('text').encode()).hexdigest()[:8]}")
    hub.requests.clear()
    assert prepare(made).documents.kept == 120 and not hub.requests


def test_repository_without_a_card(web, hub, bpe):
    train, test = make_texts(40, 1), make_texts(40, 2)
    files = {"train.jsonl.gz": gzip.compress(jsonl(train).encode()), "test.jsonl": jsonl(test).encode()}
    hub.publish("lab/plain", files | {"dataset_infos.json": b"{}"})
    for split, texts in (("train", train), ("test", test)):
        prepare(web(split, dataset="lab/plain", split=split))
        assert_holds(web(split).out, bpe, texts)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tokenizer": "lab/gated"}, r"lab/gated: is gated; accept its terms at http.*/lab/gated.*hf auth login"),
        ({"tokenizer": "lab/typo"}, "neither a local path nor a model"),
        ({"dataset": "lab/typo"}, "no such data set"),
        ({"revision": "v9"}, "no such revision"),
        ({"subset": "frist"}, "did you mean 'first'"),
        ({"split": "test"}, "no split 'test'"),
        ({"text_column": "body"}, "no column 'body'.*'url', 'text', 'score'"),
    ],
)
def test_refusals_say_what_to_do(web, hub, waits, keys, message):
    hub.gated.add("lab/gated")
    with pytest.raises(UserError, match=message):
        fetch(web(**keys))
    assert not waits
    fetch(web(subset="first"))  # the mistake has not reserved the folder
