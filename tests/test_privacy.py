"""What is made to be shared names no path, user, host or key."""

import getpass
import socket
import subprocess

import pytest

from looped_common.privacy import anonymous
from pipeline.runtime import provenance
from pipeline.runtime.study_folder import spelled
from tests.convert.samples import byte_model, looped, save


def test_a_run_records_the_changes_to_the_code_and_nothing_else(tmp_path, monkeypatch):
    tracked = ["pipeline/a.py", "launch/clusters/mine.yaml", "configs/mine.yaml"]
    for name in tracked:
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    for command in ("init", "add .", "-c user.name=a -c user.email=a@example.org commit -m first"):
        subprocess.run(["git", *command.split()], cwd=tmp_path, check=True, capture_output=True)
    for name in [*tracked, "pipeline/new é.py", "pipeline/.env"]:
        (tmp_path / name).write_text("edited\n" if name.endswith(".py") else "HF_TOKEN=secret\n")
    monkeypatch.setattr(provenance, "SOURCE", tmp_path)
    diff = provenance.code_state.__wrapped__()["diff"]
    assert diff.count("+edited") == 2 and "secret" not in diff


@pytest.mark.parametrize("options", [[], ["--unroll=2"]])
def test_an_export_holds_no_path_or_address(tmp_path, options):
    recipe = {"train.init_from": f"{tmp_path}/parent/model", "data.mix": {"https://inside.example/ann/web": 1}}
    lineage = {"run_dir": str(tmp_path), "recipe": recipe, "sources": {"abc": "~ann/data/web"}}
    looped("export", save(byte_model(), tmp_path / "model", lineage), tmp_path / "export", *options)
    assert "| recipe.train.init_from | parent/model |" in (tmp_path / "export/README.md").read_text()
    for path in (path for path in (tmp_path / "export").rglob("*") if path.is_file()):
        assert not [text for text in (tmp_path.name, "inside.example", "ann/") if text.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("/home/ann/my data/web: has no shards; see docs/data.md", "web: has no shards; see docs/data.md"),
        ("https://ann:key@inside.example/data/web: cannot be read", "web: cannot be read"),
        ("run: is in use by process 7 on gpu-17; wait", "run: is in use by process 7; wait"),
        ("rank 3: OSError('10.0.0.1 refused the key abc')", "rank 3: OSError"),
        (f"{getpass.getuser()} lost {socket.gethostname()} and gpu-17", "USER lost HOST and HOST"),
    ],
)
def test_an_error_as_a_report_gives_it(message, expected):
    assert anonymous(message, ["gpu-17"]) == expected


def test_a_name_made_of_settings_holds_no_path_however_deep():
    assert spelled({"model.options": {"tables": ["/scratch/ann/t.json"]}}) == "options={'tables': ['t.json']}"
