import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from looped_common.errors import UserError
from looped_common.files import write_text
from looped_common.lock import WriterLock
from pipeline.tracking import mirroring, sync, syncing, try_sync, ui_command
from pipeline.tracking.store import find_store
from pipeline.tracking.syncing import Follower
from tests.tracking.folders import evaluate_run, finish, finished_run, start_run, take_steps, write_study
from tests.tracking.reading import Reader, is_sound, losses


@pytest.mark.parametrize(
    ("files", "folder", "home"),
    [
        (["runs/deep/a/run.json", "runs/deep/mlflow.db"], "runs/deep/a", "runs"),
        (["runs/a/run.json"], ".", "runs"),
        (["x/a/run.json"], "x/a", "x"),
        (["x/a/run.json"], "x", "x"),
        (["x/y/a/run.json", "x/mlflow.db"], "x/y/a", "x"),
        (["x/studies/s/study.json"], "x/studies/s", "x"),
        (["x/runs/a/run.json"], "x", "x/runs"),
        (["x/out/evaluation.json"], "x/out", "x"),
    ],
)
def test_where_the_store_is(tmp_path, files, folder, home):
    for name in files:
        write_text(tmp_path / name, "{}")
    assert find_store(Path(folder)).file == tmp_path / home / "mlflow.db"


def test_a_store_in_a_shared_folder_claims_only_the_runs_beside_it(tmp_path):
    for name in ("tmp/mlflow.db", "tmp/a/run.json", "tmp/mine/b/run.json"):
        write_text(tmp_path / name, "{}")
    (tmp_path / "tmp").chmod(0o1777)
    assert [str(find_store(Path(run))) for run in ("tmp/a", "tmp/mine/b")] == ["tmp/mlflow.db", "tmp/mine/mlflow.db"]


def test_the_ui_command_is_short_or_quoted(tmp_path):
    for name in ("scratch/a/run.json", "my runs/a/run.json"):
        write_text(tmp_path / name, "{}")
    (tmp_path / "runs").symlink_to(tmp_path / "scratch")
    assert ui_command(Path("runs/a")) == ui_command(Path("scratch/a")) == "looped ui"
    assert ui_command(Path("my runs/a")) == f"looped ui '{tmp_path}/my runs/a'"


def test_the_package_is_light():
    code = "import sys, pipeline.tracking; sys.exit(bool({'torch', 'mlflow'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_missing_folder_is_an_error_and_an_empty_one_gets_no_store(tmp_path):
    with pytest.raises(UserError, match="nowhere: no such folder"):
        sync(Path("nowhere"))
    assert "holds no runs" in sync(tmp_path)
    assert not list(tmp_path.iterdir())


# Forked after the imports, which saves their cost and starts all the writers at the same instant.
CROWD = """
import multiprocessing, pathlib, sys
import mlflow.store.tracking.sqlalchemy_workspace_store, pipeline.tracking.mirror
import sqlalchemy.orm
from pipeline.tracking import sync
sqlalchemy.orm.configure_mappers()
multiprocessing.get_context("fork").Pool(len(sys.argv) - 1).map(sync, map(pathlib.Path, sys.argv[1:]), chunksize=1)
"""


def test_many_processes_may_sync_to_a_new_store_at_once(tmp_path, data):
    names = ["a", "b", "c"]
    folders = [finished_run(tmp_path / "runs" / name, data).path for name in names]
    subprocess.run([sys.executable, "-c", CROWD, *folders, *folders], check=True)
    store = Reader(tmp_path / "runs" / "mlflow.db")
    assert is_sound(tmp_path / "runs" / "mlflow.db")
    assert [store.history(name) for name in names] == [losses(range(1, 7))] * 3
    assert len(store.models()) == 3


def test_mirroring_syncs_at_the_end_even_if_the_block_fails(runs, store, data, capsys):
    with pytest.raises(KeyError), mirroring(runs / "arm"):
        finished_run(runs / "arm", data)
        raise KeyError
    assert (store.history("arm"), capsys.readouterr().err) == (losses(range(1, 7)), "")


def test_a_slurm_job_leaves_the_embedded_store_alone(tmp_path, data, monkeypatch, capsys):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with mirroring(tmp_path / "runs" / "arm"):
        run = finished_run(tmp_path / "runs" / "arm", data)
    try_sync(run.path)
    assert (list((tmp_path / "runs").iterdir()), capsys.readouterr().err) == ([run.path], "")


def test_a_ui_on_another_host_has_the_store_to_itself(runs, store, data, capsys):
    finished_run(runs / "arm", data)
    with WriterLock(find_store(runs).ui_lock("login2.cluster")):
        try_sync(runs)
        with pytest.raises(UserError, match=r"`looped ui` on login2\.cluster"):
            sync(runs)
    assert (store.runs(), capsys.readouterr().err) == ([], "")


def test_following_reads_only_what_has_changed(runs, store, data):
    done, live = finished_run(runs / "done", data), start_run(runs / "live", data)
    study, follower = write_study(runs, "s", {"done": done, "live": live}), Follower(runs, find_store(runs))

    def read():
        with patch.object(syncing, "describe", wraps=syncing.describe) as spy:
            assert follower.catch_up() == []
        return [call.args[1].name for call in spy.call_args_list]

    assert (read(), read()) == (["done", "live", "s"], [])
    take_steps(live, range(1, 7))
    assert read() == ["live"]
    finish(live)
    assert read() == ["live", "s"]
    evaluate_run(done, {4: 0.5})
    write_text(study.report / "index.html", "")
    assert read() == ["done", "s"]
    assert (store.history("live, seed 42"), store.run("s").info.status) == (losses(range(1, 7)), "FINISHED")
