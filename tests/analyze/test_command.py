import hashlib
import json
import os
import shutil

import pytest
import torch
from pytest import approx

from data_prep import read_manifest
from looped_common.errors import UserError
from looped_common.lock import WriterLock
from pipeline.analyze import AnalysisRequest, analyze, is_up_to_date
from pipeline.model import ModelError
from tests.analyze.helpers import analysed, rows
from tests.convert.samples import byte_model, looped, save


@pytest.fixture
def model(tmp_path):
    return save(byte_model(layout="2x2"), tmp_path / "run" / "model", lineage={"step": 7})


def test_the_command_writes_tables_pictures_and_its_record(model, data, tmp_path):
    result = looped("analyze", model.parent, "--data", data, "--out", tmp_path / "out", "--nproc", 1)
    manifest = read_manifest(data)
    assert f"has only {manifest.sequences('val')} validation sequences" in result.stderr
    assert "Block pairs" in result.stderr
    assert "Mean C over lags 1–3 (24 pairs beyond K)" in result.stdout
    for name in ("geometry", "interaction", "lags", "pairings"):
        assert (tmp_path / "out" / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    expected = {
        "format_version": 1,
        "model": str(model),
        "weights_sha256": hashlib.sha256((model / "model.safetensors").read_bytes()).hexdigest(),
        "lineage": {"step": 7},
        "loops": 6,
        "sequences": manifest.sequences("val"),
        "data_fingerprint": manifest.fingerprint,
    }
    assert json.loads((tmp_path / "out" / "analysis.json").read_text()).items() >= expected.items()


def test_two_ranks_give_what_one_does(model, data, tmp_path, no_pictures):
    for ranks in (1, 2):
        options = ["--loops", 4, "--sequences", 5, "--lags", "0-1", "--nproc", ranks]
        looped("analyze", model, "--data", data, "--out", tmp_path / str(ranks), *options)
    for name in ("geometry.csv", "interaction.csv", "summary.csv"):
        assert rows(tmp_path / "2" / name) == [approx(row, abs=1e-5) for row in rows(tmp_path / "1" / name)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--sequences", 1000], r"validation sequences, fewer than the 1000 asked for"),
        (["--sequences", 0], "--sequences: input should be greater"),
        (["--loops", 0], "--loops: input should be greater"),
        (["--loops", 2, "--lags", "1-6"], "no pair of blocks beyond K=2 has lag 6; that takes --loops 9 or more"),
        (["--lags", "6-1"], "--lags: the range 6-1 runs backwards"),
        (["--angle-unit", "degrees"], "--angle-unit: input should be 'pi' or 'radians'"),
    ],
)
def test_bad_input_is_refused_before_any_work(options, message, model, data, tmp_path):
    with pytest.raises(UserError, match=message):
        looped("analyze", model, "--data", data, "--out", tmp_path / "out", *options)
    assert not (tmp_path / "out").exists()


def test_an_out_folder_that_cannot_be_made_is_refused(model, data):
    with pytest.raises(UserError, match="choose another --out"):
        analyze(AnalysisRequest(model=model, data=data, out=model / "config.json"))


def test_with_nothing_beyond_the_horizon_there_is_a_message_and_no_lag_file(data, tmp_path, capsys, no_pictures):
    out = analysed(byte_model(layout="2x2"), data, tmp_path, loops=4, sequences=2)
    (out / "lags.png").touch()
    analysed(byte_model(layout="2x2"), data, tmp_path, loops=2, sequences=1)
    assert {path.stem for path in out.glob("[!.]*")} == {"analysis", "measurements", "geometry", "interaction"}
    messages = capsys.readouterr().err
    assert "no lag summary: at 2 loops, no pair of blocks beyond K=2" in messages
    assert "no intervals" in messages
    assert "nan" not in (out / "geometry.csv").read_text() + (out / "interaction.csv").read_text()


def test_a_diverged_model_gets_a_message_not_nan(data, tmp_path):
    model = byte_model(layout="2x2", initial="channel")
    model.initial.a.data = torch.full((32,), 1e12)
    with pytest.raises(UserError, match="overflow or are NaN from loop 4 on"):
        analysed(model, data, tmp_path, loops=6, sequences=2)
    assert not any((tmp_path / "analysis").glob("[!.]*"))


def test_only_what_is_out_of_date_is_done_again(model, data, tmp_path, capsys, no_pictures):
    request = AnalysisRequest(model=model, data=data, out=tmp_path / "out", loops=5, sequences=2)
    assert not is_up_to_date(request)
    analyze(request)
    assert is_up_to_date(request)
    assert is_up_to_date(request.model_copy(update={"model": shutil.copytree(model, tmp_path / "moved")}))
    for change in ({"loops": 4}, {"sequences": 3}, {"precision": "bf16"}, {"lags": (1,)}, {"model": tmp_path / "no"}):
        assert not is_up_to_date(request.model_copy(update=change))

    capsys.readouterr()
    request = request.model_copy(update={"lags": (2,)})
    analyze(request)
    assert "Block pairs" not in capsys.readouterr().err
    assert rows(request.out / "summary.csv")[0]["pairs"] == 4

    (request.out / "lags.csv").unlink()
    assert not is_up_to_date(request)
    (request.out / "analysis.json").unlink()  # as an interrupted summary leaves it
    analyze(request)
    assert "Block pairs" not in capsys.readouterr().err
    before = rows(request.out / "lags.csv")

    # Other weights in the same file with the same size and time, as `cp -p` can leave them.
    weights, other = model / "model.safetensors", save(byte_model(layout="2x2", seed=1), tmp_path / "other")
    status = weights.stat()
    weights.write_bytes((other / weights.name).read_bytes())
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not is_up_to_date(request)
    with pytest.raises(ModelError, match="does not match its checksum"):
        analyze(request)
    shutil.copy(other / "checks.json", model)
    analyze(request)
    assert rows(request.out / "lags.csv") != before

    (request.out / "measurements.safetensors").write_bytes(b"cut short")
    assert not is_up_to_date(request)
    analyze(request)
    assert is_up_to_date(request)


def test_weights_that_change_while_they_are_read_are_refused(model, data, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "pipeline.inference.loading.load_model", lambda *_, **__: save(byte_model(layout="2x2", seed=1), model)
    )
    with pytest.raises(UserError, match="changed while it was being read"):
        analyze(AnalysisRequest(model=model, data=data, out=tmp_path / "out"))


def test_a_second_writer_is_refused_and_changes_nothing(model, data, tmp_path, no_pictures):
    request = AnalysisRequest(model=model, data=data, out=tmp_path / "out", loops=2, sequences=2)
    analyze(request)
    with WriterLock(request.out / ".lock"):
        for ranks in (1, 2):
            with pytest.raises(UserError, match="out: is in use by process"):
                looped("analyze", model, "--data", data, "--out", request.out, "--loops", 3, "--nproc", ranks)
    assert is_up_to_date(request)


def test_a_nonloop_model_runs_once_by_default(data, tmp_path, no_pictures):
    out = analysed(byte_model(layout="3x1"), data, tmp_path, sequences=2)
    assert [row["depth"] for row in rows(out / "geometry.csv")] == [3]
