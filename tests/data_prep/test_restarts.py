"""Interruptions, Slurm parts, and folders that belong to another recipe."""

import errno
import multiprocessing
import os
import pathlib
import resource
import select
import shutil
import signal
import time
from unittest.mock import patch

import pytest
from tokenizers import Tokenizer

from data_prep import fetch, finish, prepare, prepare_part, read_manifest, tasks, verify
from looped_common.errors import UserError
from tests.data_prep.helpers import all_bytes, assert_holds, jsonl, make_texts, write_jsonl

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def undisturbed(recipe):
    prepare(recipe("undisturbed"), workers=1)
    return all_bytes(recipe("undisturbed").out)


def before_rename(number, action, patch=setattr):
    """Every file lands by a rename, so these are all the points at which a run's state changes."""
    replace, count = pathlib.Path.replace, FORK.Value("i", 0)

    def counted(self, target):
        with count.get_lock():
            count.value += 1
            if count.value == number:
                action()
        return replace(self, target)

    patch(pathlib.Path, "replace", counted)


def run_in_child(function):
    """Its exit code, once it and every process that it started are gone."""
    alive, held = os.pipe()

    def in_own_group():
        os.setpgid(0, 0)
        function()

    child = FORK.Process(target=in_own_group)
    child.start()
    os.close(held)
    is_gone = select.select([alive], [], [], 60)[0]
    os.close(alive)
    if not is_gone:
        os.killpg(child.pid, signal.SIGKILL)
    child.join()
    assert is_gone, "a process was left running"
    return child.exitcode


def killed_at(made, number):
    def run():
        before_rename(number, lambda: os.killpg(0, signal.SIGKILL))
        prepare(made, workers=2)

    return run_in_child(run) == -signal.SIGKILL


def test_kill_at_any_point_ends_in_the_same_bytes(recipe, undisturbed):
    for number in range(1, 1000, 4):
        made = recipe(f"killed-{number}")
        if not killed_at(made, number):
            break
        with pytest.raises(UserError, match="incomplete"):
            read_manifest(made.out)
        prepare(made, workers=1)
        assert all_bytes(made.out) == undisturbed, number
    assert number > 30


def test_only_unfinished_work_is_redone(recipe, undisturbed, monkeypatch, tmp_path):
    def logged(self, target):
        with (tmp_path / "log").open("a") as log:
            print(target, file=log)
        return replace(self, target)

    replace = pathlib.Path.replace
    for number, kind in ((18, "tasks"), (32, "shards")):
        made = recipe(kind)
        assert killed_at(made, number)
        done = {str(path) for path in made.out.glob("unfinished/*/*.json")}
        assert any(f"unfinished/{kind}" in path for path in done)
        with monkeypatch.context() as patch:
            patch.setattr(pathlib.Path, "replace", logged)
            prepare(made)
        assert not done & set((tmp_path / "log").read_text().splitlines())
        assert all_bytes(made.out) == undisturbed


def test_workers_die_with_their_parent(recipe):
    def run():
        parent = os.getpid()
        before_rename(6, lambda: (os.kill(parent, signal.SIGKILL), time.sleep(600)))
        prepare(recipe(), workers=2)

    assert run_in_child(run) == -signal.SIGKILL


def test_killed_worker_is_reported(recipe, undisturbed, monkeypatch):
    with monkeypatch.context() as patch:
        before_rename(6, lambda: os.kill(os.getpid(), signal.SIGKILL), patch.setattr)
        with pytest.raises(UserError, match="a worker was killed"):
            prepare(recipe(), workers=1)
    prepare(recipe())
    assert all_bytes(recipe().out) == undisturbed


@pytest.mark.parametrize("number", [1, 12, 30])
def test_full_disk(recipe, undisturbed, monkeypatch, number):
    def fail():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        before_rename(number, fail, patch.setattr)
        with pytest.raises(UserError, match=r"No space left.*same command"):
            prepare(recipe())
    prepare(recipe())
    assert all_bytes(recipe().out) == undisturbed


def test_write_that_the_system_cuts_short(recipe, undisturbed):
    def run():
        resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))
        with pytest.raises(UserError, match="make room"):
            prepare(recipe())

    assert run_in_child(run) == 0
    prepare(recipe())
    assert all_bytes(recipe().out) == undisturbed


@pytest.mark.parametrize("parts", [1, 3, 9])
def test_parts_then_finish(recipe, undisturbed, parts):
    made = recipe()
    fetch(made)
    for part in reversed(range(parts)):
        with pytest.raises(UserError, match="tasks are unfinished"):
            finish(made)
        prepare_part(made, part, parts)
    with pytest.raises(UserError, match="incomplete"):
        read_manifest(made.out)
    finish(made)
    prepare_part(made, 0, parts)
    assert all_bytes(made.out) == undisturbed


def test_parts_and_whole_runs_at_the_same_time(recipe, undisturbed):
    made = recipe()
    for jobs in ([(prepare_part, made, part, 3, 1) for part in range(3)], [(prepare, made, 1)] * 3):
        children = [FORK.Process(target=function, args=arguments) for function, *arguments in jobs]
        for child in children:
            child.start()
        for child in children:
            child.join()
        assert [child.exitcode for child in children] == [0, 0, 0]
    assert all_bytes(made.out) == undisturbed


def test_of_two_recipes_at_once_one_gets_the_folder(recipe, bpe, texts):
    def run(seq_len):
        try:
            prepare(recipe(seq_len=seq_len), workers=1)
        except UserError as error:
            os._exit(3 if "different recipe" in str(error) else 1)

    children = {seq_len: FORK.Process(target=run, args=[seq_len]) for seq_len in (32, 64)}
    for child in children.values():
        child.start()
    for child in children.values():
        child.join()
    assert sorted(child.exitcode for child in children.values()) == [0, 3]
    assert children[read_manifest(recipe().out).seq_len].exitcode == 0
    assert_holds(recipe().out, bpe, texts)


def test_under_slurm_the_last_step_waits_for_receipts_that_nfs_still_hides(recipe, undisturbed, monkeypatch, tmp_path):
    made = recipe()
    prepare_part(made, 0, 1)
    receipt = next(made.out.glob("unfinished/tasks/*.json"))
    hidden = receipt.rename(tmp_path / "hidden")
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setattr("time.sleep", lambda _: hidden.exists() and hidden.rename(receipt))
    finish(made, workers=1)
    assert all_bytes(made.out) == undisturbed


def test_purged_ledgers_are_made_again(recipe):
    right, made = recipe("right", tokens=3000), recipe(tokens=3000)
    prepare_part(made, 0, 1)
    for path in made.out.glob("unfinished/tasks/*.ledger"):
        path.unlink()
    assert prepare(made) == prepare(right)


def test_purged_intermediate_tokens_are_made_again(recipe, undisturbed):
    prepare_part(recipe(), 0, 1)
    next(recipe().out.glob("unfinished/tasks/*.train")).unlink()
    finish(recipe())
    assert all_bytes(recipe().out) == undisturbed


def test_complete_folder_is_left_alone(recipe, corpus, tmp_path):
    first = prepare(recipe())
    stamps = {path: path.stat().st_mtime_ns for path in recipe().out.rglob("*")}
    corpus.touch()
    assert prepare(recipe()) == prepare(recipe(input=[shutil.copy(corpus, tmp_path / "moved.jsonl")])) == first
    assert {path: path.stat().st_mtime_ns for path in recipe().out.rglob("*")} == stamps


@pytest.mark.parametrize("lost", ["train/train-000001.tar", "tokenizer.json"])
def test_deleted_file_is_made_again(recipe, undisturbed, lost):
    prepare(recipe())
    (recipe().out / lost).unlink()
    prepare(recipe())
    assert all_bytes(recipe().out) == undisturbed


@pytest.mark.parametrize("begin", [prepare, lambda made: prepare_part(made, 0, 2)])
def test_another_recipe_is_refused(recipe, bpe, corpus, tmp_path, begin):
    begin(recipe())
    before = all_bytes(recipe().out)
    tokenizer = Tokenizer.from_file(str(bpe))
    tokenizer.add_tokens(["extra"])
    tokenizer.save(str(tmp_path / "other.json"))
    other = write_jsonl(tmp_path / "other.jsonl", make_texts(50, seed=1))
    changes = [
        ({"seq_len": 16}, "seq_len 32, not 16"),
        ({"val_fraction": 0.5}, "val_fraction"),
        ({"tokens": 500}, "tokens"),
        ({"tokenizer": tmp_path / "other.json"}, "another tokenizer"),
        ({"eos_token": "a"}, "eos_token"),
        ({"input": [other]}, "other.jsonl"),
        ({"input": [corpus, other]}, r"1 input file\(s\), not 2"),
    ]
    for keys, message in changes:
        with pytest.raises(UserError, match=f"different recipe.*{message}"):
            prepare(recipe(**keys))
        assert all_bytes(recipe().out) == before


def test_input_edited_after_completion_is_refused(recipe, corpus):
    prepare(recipe())
    corpus.write_text(corpus.read_text().replace("loop", "pool", 1))
    with pytest.raises(UserError, match="an earlier version of"):
        prepare(recipe())


def test_mended_input_goes_on(recipe, bpe, corpus, texts, tmp_path):
    second = tmp_path / "second.jsonl"
    second.write_text(jsonl(texts[:50]) + "{oops\n")
    made = recipe(input=[corpus, second])
    with pytest.raises(UserError, match="line 51"):
        prepare(made, workers=1)
    write_jsonl(second, texts[:20])
    prepare(made)
    assert_holds(made.out, bpe, [*texts, *texts[:20]])
    verify(made.out)


def test_wrong_column_does_not_reserve_the_folder(recipe):
    with pytest.raises(UserError, match="no column 'body'"):
        prepare(recipe(text_column="body"))
    assert prepare(recipe()).sequences("train")


def test_tasks_of_another_recipe_are_not_taken_when_the_plan_is_lost(recipe, undisturbed):
    prepare_part(recipe(val_fraction=0.5), 0, 1)
    (recipe().out / "unfinished/plan.json").unlink()
    prepare(recipe())
    assert all_bytes(recipe().out) == undisturbed


def test_input_that_grows_during_the_run_is_refused(recipe, bpe, corpus, texts, monkeypatch):
    with monkeypatch.context() as patch:
        before_rename(6, lambda: write_jsonl(corpus, [*texts, "late"]), patch.setattr)
        with pytest.raises(UserError, match=r"corpus\.jsonl: changed while"):
            prepare(recipe(), workers=1)
    prepare(recipe())
    assert_holds(recipe().out, bpe, [*texts, "late"])


def test_nothing_is_kept_of_an_input_that_was_being_copied_over(recipe, bpe, corpus, texts):
    made, read_piece = recipe(task_bytes=10**6), tasks.read_piece

    def read_half(*arguments):
        write_jsonl(corpus, texts[:100])
        yield from read_piece(*arguments)
        write_jsonl(corpus, texts)

    fetch(made)
    with patch.object(tasks, "read_piece", read_half), pytest.raises(UserError, match="changed while"):
        prepare_part(made, 0, 1)
    prepare(made)
    assert_holds(made.out, bpe, texts)


@pytest.mark.parametrize(("name", "message"), [("train", "already holds train"), ("unfinished", "did not write")])
def test_foreign_folder_is_not_written_into(recipe, name, message):
    write_jsonl(recipe().out / name / "mine.jsonl", ["mine"])
    before = all_bytes(recipe().out)
    with pytest.raises(UserError, match=message):
        prepare(recipe())
    assert all_bytes(recipe().out) == before
