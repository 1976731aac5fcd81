import os
import re
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from looped_common.errors import UserError
from pipeline.cli.main import app
from pipeline.evaluate import TASKS, EvalRequest, evaluate, is_up_to_date, read_scores
from pipeline.evaluate.request import MAX_LOOPS
from pipeline.model import MAX_LOOPS as MODEL_MAX_LOOPS
from tests.commands import LOOPED


def test_loop_counts():
    assert EvalRequest(model="m", out="o", loops="14, 1-3,2 ,7 - 8").loops == (1, 2, 3, 7, 8, 14)
    assert MAX_LOOPS == MODEL_MAX_LOOPS


@pytest.mark.parametrize(
    ("options", "tasks"),
    [
        ({}, TASKS),
        ({"data": "d"}, ()),
        ({"text": "*.txt"}, ()),
        ({"data": "d", "task_data": "t"}, TASKS),
        ({"data": "d", "tasks": "all,boolq,piqa"}, (*TASKS, "boolq")),
        ({"tasks": "piqa, sciq,piqa"}, ("piqa", "sciq")),
        ({"tasks": "clutrr,knowledge"}, ("clutrr", "sciq", "arc_easy", "piqa")),
    ],
)
def test_which_tasks_are_run(options, tasks):
    assert EvalRequest(model="m", out="o", **options).task_names == tasks


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--loops=0", "--loops: must be from 1 to 1024, not 0"),
        ("--loops=9-3", "--loops: the range 9-3 runs backwards"),
        ("--loops=1-99999999", "--loops: must be from 1"),
        ("--loops=1,,2", "--loops: '1,,2' is not a list of numbers"),
        ("--loops=", "--loops: '' is not a list"),
        ("--tasks=,", "--tasks: takes one or more names"),
        ("--limit=0", "--limit: input should be greater than or equal to 1"),
        ("--bbh-subtasks=snark", "--bbh-subtasks: .* did you mean 'snarks'"),
        ("--precision=fp16", "--precision: input should be 'auto', 'bf16' or 'fp32'"),
        ("--sequences=3", "--sequences: .* needs --data"),
        ("--num-fewshot=-1", "--num-fewshot: input should be greater"),
        ("--num-fewshot=1", r".* lacks sciq\.fewshot\.jsonl"),
        ("--exit-thresholds=0.5,2", "--exit-thresholds: input should be less than or equal to 1"),
        ("--exit-thresholds=half", "--exit-thresholds: input should be a valid number"),
        ("--text=absent.txt", "absent.txt: no such file"),
    ],
)
def test_bad_options(model_folder, task_data, tmp_path, option, message):
    arguments = ["eval", str(model_folder), f"--task-data={task_data}", f"--out={tmp_path / 'out'}", option]
    with pytest.raises(UserError, match=f"^{message}"):
        CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert not (tmp_path / "out").exists()


def test_an_out_folder_that_cannot_be_made(model_folder, shards):
    with pytest.raises(UserError, match="choose another --out"):
        evaluate(EvalRequest(model=model_folder, data=shards, out=model_folder / "config.json"))


def test_heavy_imports_wait_until_they_are_needed(model_folder, shards, tmp_path):
    script = """
import sys
from pipeline.evaluate import EvalRequest, evaluate, is_up_to_date
request = EvalRequest(model=sys.argv[1], data=sys.argv[2], out=sys.argv[3], loops="1")
is_up_to_date(request)
print("torch" in sys.modules)
evaluate(request)
print(sorted({"lm_eval", "datasets", "transformers", "mlflow", "torch._dynamo"} & set(sys.modules)))
"""
    done = subprocess.run(
        [sys.executable, "-c", script, model_folder, shards, tmp_path], capture_output=True, text=True
    )
    assert done.stdout.split() == ["False", "[]"], done.stderr


def test_two_ranks_give_the_scores_of_one(save_model, task_data, shards, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    options = {"model": save_model(variant="huginn"), "task_data": task_data, "data": shards, "precision": "fp32"}
    (tmp_path / "say.yaml").write_text(
        "task: sciq\ntest_split: test\ndoc_to_text: question\ndoc_to_target: support\nnum_fewshot: 2\n"
        "generation_kwargs: {max_gen_toks: 4}\n"
    )
    (tmp_path / "a,b.txt").write_text("the river")
    options |= {"tasks": f"piqa,winogrande,bbh,{tmp_path}/say.yaml", "bbh_subtasks": "snarks,navigate", "loops": "1,5"}
    options |= {"text": tmp_path / "a,b.txt"}
    one, two = (
        EvalRequest(out=tmp_path / "one", **options),
        EvalRequest(out=tmp_path / "two", batch_tokens=64, **options),
    )
    evaluate(one)
    result = CliRunner().invoke(
        app, [*two.model_copy(update={"force": True}).arguments(), "--nproc=2"], catch_exceptions=False
    )

    assert result.exit_code == 0
    assert is_up_to_date(two)
    assert [s.value for s in read_scores(two.out)] == pytest.approx([s.value for s in read_scores(one.out)], abs=1e-5)
    first, second = (pq.read_table(request.out / "items.parquet") for request in (one, two))
    assert first.drop_columns(["logprobs", "score"]) == second.drop_columns(["logprobs", "score"])
    np.testing.assert_allclose(*(np.concatenate(t["logprobs"].to_pylist()) for t in (first, second)), atol=1e-4)


def test_idle_threads_hardly_spin(tmp_path):
    environment = {key: value for key, value in os.environ.items() if key != "GOMP_SPINCOUNT"}
    command = [*LOOPED, "eval", tmp_path, "--out", tmp_path / "out"]
    done = subprocess.run(command, env=environment | {"OMP_DISPLAY_ENV": "verbose"}, capture_output=True, text=True)
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\w+)'", done.stderr)) == {"1000"}
