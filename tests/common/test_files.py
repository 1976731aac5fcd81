import os

import pytest

from looped_common.errors import UserError
from looped_common.files import (
    atomic_file,
    is_visible,
    read_json,
    read_text,
    sha256_file,
    sha256_json,
    write_json,
    write_text,
)


def test_the_old_content_stays_until_the_new_is_whole(tmp_path):
    path = tmp_path / "new" / "folder" / "file"
    write_text(path, "old")
    with atomic_file(path) as temporary:
        temporary.write_text("new")
        assert path.read_text() == "old"
    assert path.read_text() == "new"
    assert list(path.parent.iterdir()) == [path]


def test_an_interrupted_write_leaves_nothing_behind(tmp_path):
    write_text(tmp_path / "kept", "old")
    for name in ("kept", "absent"):
        with pytest.raises(KeyboardInterrupt), atomic_file(tmp_path / name) as temporary:
            temporary.write_text("half")
            raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"kept": "old"}


def test_two_writers_do_not_mix(tmp_path):
    with atomic_file(tmp_path / "file") as slow:
        slow.write_text("slow")
        write_text(tmp_path / "file", "quick")
    assert (tmp_path / "file").read_text() == "slow"


def test_permissions_are_those_of_an_ordinary_file(tmp_path):
    (tmp_path / "ordinary").touch()
    write_text(tmp_path / "atomic", "")
    assert (tmp_path / "atomic").stat().st_mode == (tmp_path / "ordinary").stat().st_mode


def test_json_round_trip(tmp_path):
    content = {"format_version": 1, "name": "naïve"}
    write_json(tmp_path / "file", content)
    assert read_json(tmp_path / "file", format_version=2) == content


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"a": }', "line 2: not valid JSON"),
        ("[]", "expected a JSON object"),
        ("{}", "has no format_version"),
        ('{"format_version": 2}', "upgrade Looped"),
    ],
)
def test_bad_json_is_named(tmp_path, text, message):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(UserError, match=rf"bad\.json.*{message}"):
        read_json(tmp_path / "bad.json", format_version=1)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UserError, match="absent: cannot be read"):
        read_text(tmp_path / "absent")


def test_hashes(tmp_path):
    (tmp_path / "file").write_bytes(b"abc")
    assert sha256_file(tmp_path / "file") == "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
    assert sha256_json({"a": 1, "b": 2}) == sha256_json({"b": 2, "a": 1}) != sha256_json({"a": 2, "b": 1})


def test_a_byte_order_mark_is_honoured_and_nothing_is_guessed(tmp_path):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / "file").write_text("naïve", encoding)
        assert read_text(tmp_path / "file") == "naïve"
    for content, message in ((b"a\0b\0", "NUL bytes.*UTF-8"), (b"a\ncaf\xe9", "line 2: not UTF-8")):
        (tmp_path / "file").write_bytes(content)
        with pytest.raises(UserError, match=message):
            read_text(tmp_path / "file")


def test_a_listed_file_is_waited_for_and_an_absent_one_is_not(tmp_path, monkeypatch):
    (tmp_path / "new").touch()
    lexists, naps = os.path.lexists, []
    monkeypatch.setattr("time.sleep", naps.append)
    monkeypatch.setattr("os.path.lexists", lambda path: lexists(path) and (path != tmp_path / "new" or len(naps) > 2))
    assert not is_visible(tmp_path / "no" / "such") and not naps
    assert is_visible(tmp_path / "new")
