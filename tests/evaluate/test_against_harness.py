"""Every log-probability and metric equals stock lm-evaluation-harness's on the same weights."""

import numpy as np
import pyarrow.parquet as pq
import pytest

from pipeline import load_model
from pipeline.evaluate import EvalRequest, evaluate, read_record
from tests.evaluate.samples import EOS


def assert_agrees(out, scores, expected, loops, tolerance):
    rows = pq.read_table(out / "items.parquet", filters=[("loops", "=", loops)]).to_pylist()
    values = {(score.task, score.metric): score.value for score in scores if score.loops == loops}
    assert {row["task"] for row in rows} == set(expected)
    for task, (metrics, logprobs) in expected.items():
        found = [row for row in rows if row["task"] == task]
        assert [row["item"] for row in found] == list(range(len(logprobs)))
        for row, wanted in zip(found, logprobs, strict=True):
            np.testing.assert_allclose(row["logprobs"], wanted, rtol=0, atol=tolerance, err_msg=task)
        assert {metric: values[task, metric] for metric in metrics} == pytest.approx(metrics), task


def test_a_looped_model_equals_its_unrolled_twin_on_all_tasks(save_model, tokenizer_file, task_data, tmp_path):
    from tests.evaluate.stock import stock_results, stock_tasks, unrolled_lm

    folder, out = save_model(max_position_embeddings=56), tmp_path / "out"  # short, so that items are truncated
    options = {"bbh_subtasks": "snarks,navigate,sports_understanding", "precision": "fp32"}
    scores = evaluate(EvalRequest(model=folder, task_data=task_data, loops="2,5", out=out, **options))

    tasks = stock_tasks(read_record(out)["tasks"], task_data, tmp_path)
    assert len(tasks) == 13
    for loops in (2, 5):
        lm = unrolled_lm(load_model(folder), loops, tokenizer_file, EOS, batch_size=16)
        assert_agrees(out, scores, stock_results(lm, tasks), loops, tolerance=2e-4)

    requests = [request.args for request in tasks["proofwriter"].instances]
    lengths = np.array([len(lm.tok_encode(context + choice)) for context, choice in requests]).reshape(-1, 3)
    too_long = (lengths.max(1) > 56 + 1).sum()
    assert 0 < too_long < len(lengths)
    assert {score.truncated for score in scores if score.task == "proofwriter"} == {too_long}


@pytest.mark.slow
def test_smollm2_on_real_items_of_each_task(real_data, tmp_path):
    from lm_eval.models.huggingface import HFLM

    from pipeline.convert.importing import import_model
    from tests.evaluate.stock import stock_results, stock_tasks

    name, out = "HuggingFaceTB/SmolLM2-135M", tmp_path / "out"
    import_model(name, tmp_path / "model")
    options = {"bbh_subtasks": "date_understanding,snarks,navigate", "limit": 2, "precision": "fp32"}
    scores = evaluate(EvalRequest(model=tmp_path / "model", task_data=real_data / "tasks", out=out, **options))

    lm = HFLM(name, dtype="float32", batch_size=4, device="cpu")
    expected = stock_results(lm, stock_tasks(read_record(out)["tasks"], real_data / "tasks", tmp_path), limit=2)
    assert_agrees(out, scores, expected, loops=1, tolerance=2e-3)
