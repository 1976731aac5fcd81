"""Every log-probability and metric equals stock lm-evaluation-harness's on the same weights."""

import random

import numpy as np
import pyarrow.parquet as pq
import pytest

from pipeline import load_model
from pipeline.evaluate import EvalRequest, evaluate, read_record
from pipeline.runtime.scores import read_headline_items
from tests.evaluate.samples import EOS, read_rows, sample_rows, sentence, short_gsm8k, write_rows


def assert_agrees(out, scores, expected, loops, tolerance):
    rows = pq.read_table(out / "items.parquet", filters=[("loops", "=", loops)]).to_pylist()
    values = {(score.task, score.metric): score.value for score in scores if score.loops == loops}
    assert {row["task"] for row in rows} == set(expected)
    for task, (metrics, logprobs) in expected.items():
        found = [row for row in rows if row["task"] == task]
        assert [row["item"] for row in found] == list(range(len(logprobs)))
        for row, wanted in zip(found, logprobs, strict=True):
            if row["text"] is None:
                np.testing.assert_allclose(row["logprobs"], wanted, rtol=0, atol=tolerance, err_msg=task)
            else:
                assert [row["text"]] == wanted, task
        assert {metric: values[task, metric] for metric in metrics} == pytest.approx(metrics, rel=tolerance), task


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


def test_a_looped_model_equals_its_unrolled_export_on_every_kind_of_task(save_model, task_data, tmp_path):
    from tests.evaluate.stock import exported_lm, stock_results, stock_tasks

    rng, data = random.Random(3), tmp_path / "data"
    write_rows(data / "arc_easy.jsonl", read_rows(task_data / "arc_easy.jsonl"))
    write_rows(data / "arc_easy.fewshot.jsonl", [sample_rows(rng, index)["arc_easy"] for index in range(20)])
    write_rows(data / "lambada_openai.jsonl", [{"text": sentence(rng, 20)} for _ in range(8)])
    write_rows(data / "wikitext.jsonl", [{"page": sentence(rng, words)} for words in (8, 40, 1000)])
    for name in ("gsm8k", "gsm8k.fewshot"):
        problems = [{"question": sentence(rng, 30), "answer": f"{sentence(rng)}\n#### {n}"} for n in range(12)]
        write_rows(data / f"{name}.jsonl", problems)
    # Graded by code of its own, and by a metric that is no mean.
    write_rows(data / "mass.jsonl", read_rows(task_data / "piqa.jsonl"))
    (tmp_path / "grading.py").write_text(
        "import numpy as np\ndef grade(doc, results):\n    odds = np.exp([logprob / 20 for logprob, _ in results])\n"
        "    return {'acc': odds[doc['label']] / odds.sum(), 'f1': (doc['label'], odds.argmax())}\n"
    )
    (tmp_path / "mass.yaml").write_text(
        "task: mass\noutput_type: multiple_choice\ntest_split: test\ndoc_to_text: goal\ndoc_to_target: label\n"
        "doc_to_choice: '{{[sol1, sol2]}}'\nprocess_results: !function grading.grade\n"
        "metric_list: [{metric: acc}, {metric: f1}]\n"
    )
    gsm8k = short_gsm8k(tmp_path, ["Question:", "ir", "e s", "w"], most_tokens=24)
    folder = save_model(max_position_embeddings=230)  # short, so that prompts are cut and pages take several windows
    cases = {None: ["lambada_openai", "wikitext", gsm8k, str(tmp_path / "mass.yaml")], 5: ["arc_easy"]}
    options = {"model": folder, "task_data": data, "loops": "2,5", "precision": "fp32"}
    requests = [
        EvalRequest(tasks=cases[shots], num_fewshot=shots, out=tmp_path / str(shots), **options) for shots in cases
    ]
    ours = [evaluate(request) for request in requests]

    for loops in (2, 5):
        lm = exported_lm(folder, loops, tmp_path / f"export-{loops}", batch_size=4)
        for request, scores in zip(requests, ours, strict=True):
            expected = stock_results(lm, stock_tasks(request.tasks, data, tmp_path), shots=request.num_fewshot)
            assert_agrees(request.out, scores, expected, loops, tolerance=2e-3)

    found = {(s.task, s.metric): (s.shots, s.headline, s.lower_is_better, s.scale) for s in ours[0] + ours[1]}
    assert found == {
        ("lambada_openai", "perplexity"): (0, False, True, 1),
        ("lambada_openai", "acc"): (0, True, False, 100),
        ("wikitext", "word_perplexity"): (0, False, True, 1),
        ("wikitext", "byte_perplexity"): (0, False, True, 1),
        ("wikitext", "bits_per_byte"): (0, True, True, 1),
        ("gsm8k", "exact_match/strict-match"): (5, True, False, 100),
        ("gsm8k", "exact_match/flexible-extract"): (5, False, False, 100),
        ("mass", "acc"): (0, True, False, 100),
        ("mass", "f1"): (0, False, False, 1),
        ("arc_easy", "acc"): (5, False, False, 100),
        ("arc_easy", "acc_norm"): (5, True, False, 100),
    }
    assert all(score.ci_low <= score.value <= score.ci_high for score in ours[0])
    means = {task: list(values.mean(0)) for task, values in read_headline_items(requests[0].out).items()}
    assert means == {task: pytest.approx([s.value for s in ours[0] if s.headline and s.task == task]) for task in means}
    answers = pq.read_table(requests[0].out / "items.parquet", filters=[("task", "=", "gsm8k")]).to_pydict()
    assert len(set(map(len, answers["text"]))) > 4 and 0 < sum(answers["truncated"]) < 24


@pytest.mark.slow
def test_smollm2_on_real_items_of_every_kind(real_data, tmp_path):
    from lm_eval.models.huggingface import HFLM

    from pipeline.convert.importing import import_model
    from tests.evaluate.stock import stock_results, stock_tasks

    name, data, more = "HuggingFaceTB/SmolLM2-135M", tmp_path / "data", real_data / "more-tasks"
    import_model(name, tmp_path / "model")
    arc, passages = read_rows(real_data / "tasks" / "arc_easy.jsonl"), read_rows(more / "lambada_openai-test.jsonl")
    write_rows(data / "arc_easy.jsonl", arc[:2])
    write_rows(data / "arc_easy.fewshot.jsonl", arc[2:100])
    write_rows(data / "lambada_openai.jsonl", passages[:4])
    write_rows(data / "wikitext.jsonl", [{"page": row["text"]} for row in passages[4:6]])
    write_rows(data / "gsm8k.jsonl", read_rows(more / "gsm8k-test.jsonl")[:2])
    write_rows(data / "gsm8k.fewshot.jsonl", read_rows(more / "gsm8k-train.jsonl"))
    gsm8k = short_gsm8k(tmp_path, ["Question:", "</s>", "<|im_end|>"], most_tokens=32)

    lm = HFLM(name, dtype="float32", batch_size=2, device="cpu")
    cases = [
        (real_data / "tasks", {"tasks": "all", "bbh_subtasks": "snarks", "limit": 1}),
        (data, {"tasks": "arc_easy", "num_fewshot": 5}),
        (data, {"tasks": ["lambada_openai", "wikitext"]}),
        (data, {"tasks": [gsm8k], "num_fewshot": 1}),
    ]
    for number, (folder, options) in enumerate(cases):
        paths = {"model": tmp_path / "model", "task_data": folder, "out": tmp_path / str(number)}
        scores = evaluate(request := EvalRequest(precision="fp32", **paths, **options))
        names = request.tasks if number else read_record(request.out)["tasks"]
        expected = stock_results(lm, stock_tasks(names, folder, tmp_path), request.limit, request.num_fewshot)
        assert_agrees(request.out, scores, expected, loops=1, tolerance=2e-3)
