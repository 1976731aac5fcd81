"""Cluster profiles and job scripts. tests/cluster submits them to a real Slurm."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from looped_common.settings import LAUNCH
from pipeline.execute.profile import Resources
from pipeline.execute.slurm import render, submit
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
    shutil.copytree(LAUNCH, code / "launch")
    # srun's options come first, and the rest is the task. Under pyxis, even that starts in the image's own folder.
    setup = ['exec() { shift 2; while [[ $1 == --* ]]; do shift; done; cd /; builtin exec "$@"; }']
    wrapper = ["env", "-i", "-C", "/", f"WORD={(hostile := '$(touch injected) ; #')}"]
    resources = Resources(wrapper=wrapper, python=sys.executable, srun_options={"container-image": hostile})
    (code / "pipeline").mkdir(parents=True)
    (code / "pipeline/__init__.py").touch()
    (code / "pipeline/__main__.py").write_text(
        "import json, os, sys; print(json.dumps([os.getcwd(), os.environ['WORD'], *sys.argv[1:]]))"
    )
    arguments = ["a b", "`touch injected`", "{{environment}}", "\"'; touch injected", "new\nline", "--environment"]
    script = render("task", {"job-name": "x"}, setup, resources, code, arguments)
    assert json.loads(subprocess.run(["bash"], input=script, text=True, capture_output=True).stdout) == [
        str(tmp_path),
        hostile,
        *arguments,
    ]
    assert not (tmp_path / "injected").exists()


@pytest.mark.parametrize(
    "command", [["study", "allocation", "tune.optim.lr=[1e-3]"], ["study", "allocation"], ["doctor"]]
)
def test_every_task_runs_in_the_container_and_no_script_needs_this_python(capsys, tmp_path, command):
    profile = "wrapper: apptainer exec --nv $SCRATCH/image.sif\nsrun_options: {container-image: a b.sqsh}"
    (tmp_path / "mine.yaml").write_text(profile)
    for script in scripts(capsys, *command, "--cluster=mine.yaml"):
        (line,) = (line for line in script.splitlines() if " python " in line)
        assert re.search(
            r"srun .*--container-image='a b.sqsh' .* apptainer exec --nv \$SCRATCH/image.sif python ", line
        )
        assert sys.executable not in script
        subprocess.run(["bash", "-n"], input=script, text=True, check=True)


def test_a_sites_defaults_reach_sbatch_but_nothing_that_would_outrank_the_profile(tmp_path, monkeypatch):
    (sbatch := tmp_path / "sbatch").write_text('#!/bin/sh\nprintf "%s\\n" "$@" > seen; env >> seen; echo 7')
    sbatch.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    for name in ("SBATCH_ACCOUNT", "SBATCH_GRES", "SLURM_MEM_PER_CPU", "SLURM_CONF"):
        monkeypatch.setenv(name, "given")
    script = render("task", {"partition": "it's mine"}, ["#SBATCH --comment=no"], Resources(), tmp_path, [])
    (tmp_path / "job.sbatch").write_text(script)
    assert submit(tmp_path / "job.sbatch") == "7"
    seen = (tmp_path / "seen").read_text().splitlines()
    assert seen[:3] == ["--parsable", "--partition=it's mine", str(tmp_path / "job.sbatch")]
    assert {line for line in seen if line.endswith("=given")} == {"SBATCH_ACCOUNT=given", "SLURM_CONF=given"}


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
        ({"wrapper": "module load apptainer && apptainer exec a.sif"}, "wrapper: takes one command"),
        ({"wrapper": "A=1 apptainer exec a.sif"}, "wrapper: takes one command"),
        ({"wrapper": "apptainer exec 'a.sif"}, "wrapper: No closing quotation"),
        ({"srun_options": {"ntasks": 4}}, "Looped sets 'ntasks'"),
        ({"srun_options": {"--container-image": "a"}}, "not an option of srun"),
        ({"srun_options": {"gpus-per-task": 1}}, "would hide some of a node's GPUs"),
        ({"options": {"dependency": "x"}}, "Looped sets 'dependency'"),
        ({"options": {"gpus-per-task": 1}}, "would hide some of a node's GPUs"),
        ({"evaluate": {"options": {"gpu-bind": "closest"}}}, "would hide some of a node's GPUs"),
    ],
)
def test_a_bad_profile_names_its_key(capsys, tmp_path, profile, expected):
    (tmp_path / "mine.yaml").write_text(json.dumps(profile))
    assert expected in refusal(capsys, "train", "qwen/4x7", "--cluster=mine.yaml", "--dry-run")
