"""Data folders at a URL."""

import base64
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from data_prep import is_url, local_folder, prepare, read_manifest
from looped_common.errors import UserError
from tests.data_prep.file_server import FileServer
from tests.data_prep.helpers import all_bytes

SECOND = "train/train-000001.tar"


@pytest.fixture
def server(recipe, monkeypatch):
    monkeypatch.setattr("data_prep.remote._WAITS", (0,) * 5)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    made = recipe(shard_bytes=150_000)
    prepare(made, workers=1)
    with FileServer(made.out) as server:
        yield server


def assert_is_copy(folder, server):
    assert {name: content for name, content in all_bytes(folder).items() if name != ".lock"} == all_bytes(server.folder)


def test_dropped_and_garbled_answers_end_in_the_same_bytes(server, tmp_path, capsys):
    faults = {1: "drop", 2: "half", 3: 503, 4: "flip"}
    server.fault = lambda name, attempt: None if (name, attempt) == ("manifest.json", 4) else faults.get(attempt)
    assert_is_copy(local_folder(server.url + "/", tmp_path / "cache"), server)
    log = capsys.readouterr().err
    assert "trying again" in log and f"fetching {server.url} " in log


def test_a_node_fetches_each_shard_once(server, tmp_path):
    cache = tmp_path / "cache"
    small = local_folder(server.url, cache, shards=False)
    assert set(server.requests) == set(all_bytes(small)) == {"manifest.json", "tokenizer.json"}
    with ThreadPoolExecutor(3) as ranks:
        assert set(ranks.map(local_folder, [server.url] * 3, [cache] * 3)) == {small}
    assert {count for name, count in server.requests.items() if name != "manifest.json"} == {1}
    os.truncate(small / SECOND, 100)
    assert_is_copy(local_folder(server.url, cache), server)


def test_an_outage_keeps_what_has_arrived_and_a_whole_copy_outlasts_one(server, tmp_path, capsys):
    server.fault = lambda name, attempt: "drop" if name == SECOND else None
    with pytest.raises(UserError, match=f"{SECOND}: could not be fetched"):
        local_folder(server.url, tmp_path / "cache")
    server.fault = lambda name, attempt: None
    folder = local_folder(server.url, tmp_path / "cache")
    assert server.requests["train/train-000000.tar"] == 1
    server.fault = lambda name, attempt: 503
    assert local_folder(server.url, tmp_path / "cache") == folder and "earlier copy" in capsys.readouterr().err


def test_new_data_at_the_url_leaves_the_old_copy_alone(server, recipe, tmp_path):
    old, before = local_folder(server.url, tmp_path / "cache"), read_manifest(server.folder)
    shutil.rmtree(server.folder)
    after = prepare(recipe(seq_len=512), workers=1)
    assert read_manifest(local_folder(server.url, tmp_path / "cache")) == after and read_manifest(old) == before


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        (SECOND, "flip", "is not the file that the manifest describes"),
        ("tokenizer.json", "flip", "is not the file"),
        ("manifest.json", "flip", ".*not valid JSON"),
        (SECOND, 404, "was refused.*404"),
    ],
)
def test_a_lasting_fault_is_named_at_once(server, tmp_path, name, fault, message):
    server.fault = lambda asked, attempt: fault if asked == name else None
    with pytest.raises(UserError, match=f"{server.url}/{name}.*{message}"):
        local_folder(server.url, tmp_path / "cache")
    assert server.requests[name] <= 2 and not list(tmp_path.glob(f"cache/*/*/{name}"))


def test_credentials_come_from_netrc_and_never_from_the_url(server, tmp_path, monkeypatch, capsys):
    server.authorization = "Basic " + base64.b64encode(b"me:made-up").decode()
    for url in (server.url.replace("//", "//me:made-up@"), server.url + "?key=made-up", "s3://me:made-up/x@bucket/a"):
        with pytest.raises(UserError, match="netrc") as error:
            local_folder(url, tmp_path / "cache")
        assert "made-up" not in str(error.value) and not server.requests
    (tmp_path / ".netrc").write_text("machine 127.0.0.1 login me password made-up\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert_is_copy(local_folder(server.url, tmp_path / "cache"), server)
    assert "made-up" not in capsys.readouterr().err


def test_an_object_store_is_read_by_its_own_command(server, tmp_path, monkeypatch):
    aws = tmp_path / "bin" / "aws"
    aws.parent.mkdir()
    aws.write_text(f'#!/bin/sh\n[ "$1 $2 $4" = "s3 cp -" ] && cat "{server.folder}/${{3#s3://bucket/web/}}"\n')
    aws.chmod(0o755)
    monkeypatch.setenv("PATH", f"{aws.parent}:{os.environ['PATH']}")
    assert_is_copy(local_folder("s3://bucket/web", tmp_path / "cache"), server)


def test_local_folders_and_unknown_schemes(tmp_path):
    assert local_folder(tmp_path) == tmp_path and not is_url("data/a:b@c")
    with pytest.raises(UserError, match="starts with http://"):
        local_folder("ftp://127.0.0.1/data")
