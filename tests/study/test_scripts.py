"""Cluster profiles and job scripts. tests/cluster submits them to a real Slurm."""

import json
import subprocess
import sys

import pytest

from pipeline.execute.slurm import render
from tests.commands import looped, refusal


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scripts(capsys, *arguments):
    assert looped(*arguments, "--dry-run") == 0
    return [f"#!{script}" for script in capsys.readouterr().out.split("#!")[1:]]


def test_a_dry_run_prints_a_studys_jobs_in_order_and_writes_nothing(capsys, tmp_path):
    found = scripts(capsys, "study", "allocation", "--cluster=example")
    names = [script.split("--job-name=")[1].split()[0] for script in found]
    stages = [name.partition("-")[0] for name in names]
    assert stages == ["data", "finish", "train", "eval", *["train", "eval", "analyze"] * 4, "report"]
    assert "--array=0-15" in found[0] and "--partition=cpu" in found[0] and "gpus" not in found[0]
    assert f"afterok:{names[1]}" in found[2] and "--nodes=2 --nproc=8" in found[2]
    assert f"afterok:{names[1]}:{names[2]}" in found[3] and "--loops=1 " in found[3]
    assert f"afterany:{':'.join(names[2:-1])}" in found[-1]
    for script in found:
        subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    assert not list(tmp_path.iterdir())


def test_arguments_reach_the_command_as_they_are(tmp_path):
    code = tmp_path / "it's $(touch injected)"
    (code / "pipeline").mkdir(parents=True)
    (code / "pipeline/__init__.py").touch()
    (code / "pipeline/__main__.py").write_text("import json, sys; print(json.dumps(sys.argv[1:]))")
    arguments = ["a b", "`touch injected`", "{{environment}}", "\"'; touch injected", "new\nline"]
    script = render("task", {"job-name": "x"}, ["cd ."], code, arguments)
    assert sys.executable in script
    assert json.loads(subprocess.run(["bash"], input=script, text=True, capture_output=True).stdout) == arguments
    assert not (tmp_path / "injected").exists()


def test_a_profile_as_people_save_it(capsys, tmp_path):
    text = "\ufeffaccount: 012345\r\ntime: 24:00:00\r\nsetup: module load cuda\r\n"
    text += "options: {exclusive: true, mem-per-cpu: 4000, threads-per-core: 1, mem: 0, contiguous: false, comment: on}"
    (tmp_path / "mine.yaml").write_text(text, newline="")
    (script,) = scripts(capsys, "train", "qwen/4x7", "--cluster=mine.yaml")
    wanted = ["#SBATCH --account=012345", "#SBATCH --time=24:00:00", "#SBATCH --exclusive", "module load cuda"]
    wanted += [f"#SBATCH --{option}" for option in ("mem-per-cpu=4000", "threads-per-core=1", "mem=0", "comment=on")]
    assert set(wanted) <= set(script.splitlines()) and "contiguous" not in script


@pytest.mark.parametrize(
    ("profile", "expected"),
    [
        ({"partiton": "gpu"}, "did you mean 'partition'"),
        ({"time": "one day"}, "time: 'one day'"),
        ({"time": "5"}, "leaves no time to train"),
        ({"nodes": 3}, "cannot be divided among 3 ranks"),
        ({"account": "a\ntouch injected"}, "--account"),
        ({"options": {"dependency": "x"}}, "Looped sets 'dependency'"),
        ({"options": {"gpus-per-task": 1}}, "would hide some of a node's GPUs"),
        ({"evaluate": {"options": {"gpu-bind": "closest"}}}, "would hide some of a node's GPUs"),
    ],
)
def test_a_bad_profile_names_its_key(capsys, tmp_path, profile, expected):
    (tmp_path / "mine.yaml").write_text(json.dumps(profile))
    assert expected in refusal(capsys, "train", "qwen/4x7", "--cluster=mine.yaml", "--dry-run")
