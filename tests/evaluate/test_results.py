"""What an evaluation reports, from items to groups."""

import json
import math
from unittest.mock import patch

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from data_prep import load_tokenizer
from pipeline import load_model
from pipeline.evaluate import EvalRequest, evaluate, read_item_scores, read_record, read_scores, roll_up
from pipeline.evaluate.display import print_scores
from tests.commands import looped
from tests.evaluate.samples import EOS, VOCABULARY, read_rows, short_gsm8k, write_rows

KNOWLEDGE = [("sciq", "acc_norm"), ("arc_easy", "acc_norm"), ("piqa", "acc_norm")]
REASONING = [(task, "acc_norm") for task in ("arc_challenge", "openbookqa", "hellaswag")] + [
    (task, "acc") for task in ("winogrande", "commonsense_qa", "proofwriter", "clutrr", "bbh")
]


@pytest.fixture(scope="module")
def full(model_folder, task_data, tmp_path_factory):
    out = tmp_path_factory.mktemp("full")
    evaluate(EvalRequest(model=model_folder, task_data=task_data, loops="2,5", out=out))
    return out


def by_name(folder, loops):
    return {(score.task, score.metric): score for score in read_scores(folder) if score.loops == loops}


def items(folder, task, loops):
    return pq.read_table(folder / "items.parquet", filters=[("task", "=", task), ("loops", "=", loops)]).to_pylist()


def test_groups_average_the_headline_metrics(full):
    scores = by_name(full, 5)
    knowledge, reasoning = (np.mean([scores[key].value for key in group]) for group in (KNOWLEDGE, REASONING))
    assert scores["knowledge", "score"].value == pytest.approx(knowledge)
    assert scores["reasoning", "score"].value == pytest.approx(reasoning)
    assert scores["overall", "score"].value == pytest.approx((3 * knowledge + 8 * reasoning) / 11)
    assert {key for key, score in scores.items() if score.headline and score.kind == "task"} == {*KNOWLEDGE, *REASONING}
    assert all(score.ci_low <= score.value <= score.ci_high for score in scores.values())
    # These files are shorter than the published ones, and ProofWriter has no one size.
    assert all(score.partial != score.task.startswith("proofwriter") for score in scores.values())
    assert read_record(full)["missing_tasks"] == {}


def test_bbh_is_the_mean_of_its_14_subtasks(full):
    subtasks = [task for task in read_record(full)["tasks"] if task.startswith("bbh/")]
    means = [np.mean([np.argmax(row["logprobs"]) == row["gold"] for row in items(full, task, 2)]) for task in subtasks]
    assert len(subtasks) == 14
    assert by_name(full, 2)["bbh", "acc"].value == pytest.approx(np.mean(means))


def test_item_scores_roll_up_to_the_reported_scores(full):
    means = roll_up({task: values.mean() for task, values in read_item_scores(full, loops=2).items()})
    reported = {s.task: s.value for s in by_name(full, 2).values() if s.headline and s.kind != "difficulty"}
    assert means == pytest.approx(reported)


def test_scores_by_difficulty_and_their_baselines(full, task_data):
    scores, answers = by_name(full, 5), ["True", "False", "Unknown"]
    rows = read_rows(task_data / "proofwriter.jsonl")
    picks = [answers[np.argmax(item["logprobs"])] for item in items(full, "proofwriter", 5)]
    for depth in range(3):
        pairs = [(pick, row["answer"]) for pick, row in zip(picks, rows, strict=True) if row["QDep"] == depth]
        score, truths = scores[f"proofwriter/depth_{depth}", "acc"], [truth for _, truth in pairs]
        assert score.value == pytest.approx(np.mean([pick == truth for pick, truth in pairs]))
        assert (score.n, score.chance) == (len(pairs), pytest.approx(1 / 3))
        assert score.majority == pytest.approx(max(map(truths.count, answers)) / len(truths))
    assert [scores[f"clutrr/length_{length}", "acc"].n for length in (2, 10)] == [4, 4]
    assert scores["arc_challenge", "acc"].chance == pytest.approx((3 / 3 + 3 / 4 + 2 / 5) / 8)
    assert scores["sciq", "acc"].majority == 0.25


def test_limits_and_missing_tasks_are_marked(model_folder, task_data, tmp_path, capsys, no_pictures):
    options = {"tasks": "sciq,arc_easy,piqa,clutrr", "limit": 3, "loops": "4", "headline": "acc"}
    print_scores(evaluate(EvalRequest(model=model_folder, task_data=task_data, out=tmp_path, **options)))

    scores, printed = by_name(tmp_path, 4), capsys.readouterr().out
    assert all(score.partial for score in scores.values())
    assert [score.task for score in scores.values() if score.kind == "group"] == ["knowledge"]
    knowledge = np.mean([scores[task, "acc"].value for task, _ in KNOWLEDGE])
    assert scores["knowledge", "score"].value == pytest.approx(knowledge)
    assert "winogrande" in read_record(tmp_path)["missing_tasks"]["overall"]
    for text in ("knowledge*", f"{100 * knowledge:.1f} ±", "No overall score: missing arc_challenge", "horizon"):
        assert text in printed


def test_ties_malformed_items_and_empty_contexts(model_folder, tmp_path, capsys, no_pictures):
    same = dict.fromkeys(("distractor1", "distractor2", "distractor3", "correct_answer"), "cold water")
    write_rows(tmp_path / "sciq.jsonl", [{"support": "", "question": "is", **same}])
    choices = {"text": ["the bird", "a stone"], "label": ["A", "B"]}
    write_rows(
        tmp_path / "openbookqa.jsonl",
        [{"question_stem": stem, "choices": choices, "answerKey": "A"} for stem in ("", EOS)],
    )
    options = "Which?\nOptions:\n(A) red\n(B) cold"
    snarks = [(options, "(B)"), (options, "red, cold"), ("Which?\nOptions:\n(A) red", "(A)"), ("Which?", "(A)")]
    write_rows(tmp_path / "bbh" / "snarks.jsonl", [{"input": text, "target": target} for text, target in snarks])
    out = tmp_path / "out"
    settings = {"tasks": "sciq,openbookqa,bbh", "bbh_subtasks": "snarks", "loops": "1"}
    print_scores(evaluate(EvalRequest(model=model_folder, task_data=tmp_path, out=out, **settings)))

    (tie,) = items(out, "sciq", 1)
    assert (len(set(tie["logprobs"])), tie["acc"], tie["acc_norm"]) == (1, 0, 0)
    empty, spelled_out = items(out, "openbookqa", 1)
    assert all(map(math.isfinite, empty["logprobs"]))
    assert empty["logprobs"] != spelled_out["logprobs"]
    found = [(row["malformed"], row["gold"], row["acc"]) for row in items(out, "bbh/snarks", 1)]
    assert found[1:] == [(True, None, 0), (True, 0, 1), (True, None, 0)]
    printed = capsys.readouterr().out
    assert "Malformed items: bbh 3." in printed
    assert "bbh is not the default 14 subtasks, but the mean of snarks." in printed
    assert "published number of items: sciq 1 of 1,000, openbookqa 2 of 500, bbh/snarks 4 of 178." in printed


def test_a_diverged_model_scores_nothing(model_folder, tokenizer_file, task_data, shards, tmp_path, capsys):
    model = load_model(model_folder)
    model.history.lags[0].data.fill_(math.nan)  # first used in the third loop
    model.save(tmp_path / "model", tokenizer=tokenizer_file, eos_token=EOS)
    (tmp_path / "say.yaml").write_text(
        "task: sciq\ntest_split: test\ndoc_to_text: question\ndoc_to_target: ''\ngeneration_kwargs: {max_gen_toks: 3}\n"
    )
    write_rows(tmp_path / "text.jsonl", [{"text": "the river"}])
    options = {"tasks": f"piqa,{tmp_path}/say.yaml", "task_data": task_data, "data": shards, "loops": "2,3"}
    options["text"] = tmp_path / "text.jsonl"
    print_scores(evaluate(EvalRequest(model=tmp_path / "model", out=tmp_path, **options)))

    sound, diverged = by_name(tmp_path, 2), by_name(tmp_path, 3)
    assert sound["piqa", "acc"].non_finite == 0
    assert (diverged["piqa", "acc"].value, diverged["piqa", "acc"].non_finite) == (0, 8)
    # Its answers are empty, and so are this task's targets.
    assert (diverged["sciq", "exact_match"].value, diverged["sciq", "exact_match"].non_finite) == (0, 8)
    assert math.isnan(diverged["text", "bits_per_byte"].value)
    assert math.isnan(diverged["validation", "loss"].value)
    assert "Non-finite items" in capsys.readouterr().out


@pytest.mark.parametrize("by_size", [True, False])
def test_a_harness_group_gets_its_mean(model_folder, task_data, tmp_path, by_size, no_pictures):
    for task, count in (("piqa", 8), ("arc_easy", 3)):
        write_rows(tmp_path / f"{task}.jsonl", read_rows(task_data / f"{task}.jsonl")[:count])
    means = [{"metric": "acc", "weight_by_size": by_size}]
    group = {"group": "pair", "task": ["piqa", "arc_easy"], "aggregate_metric_list": means}
    (tmp_path / "pair.yaml").write_text(json.dumps(group))
    evaluate(
        EvalRequest(model=model_folder, task_data=tmp_path, tasks=[f"{tmp_path}/pair.yaml"], loops=2, out=tmp_path)
    )

    scores = by_name(tmp_path, 2)
    right = [[row["acc"] for row in items(tmp_path, task, 2)] for task in ("piqa", "arc_easy")]
    assert np.mean(right[0]) != np.mean(right[1])
    expected = np.mean(right[0] + right[1]) if by_size else np.mean([np.mean(each) for each in right])
    assert (scores["pair", "acc"].value, scores["pair", "acc"].n) == (pytest.approx(expected), 11)
    tasks = {task: values.mean() for task, values in read_item_scores(tmp_path, 2).items()}
    assert scores["pair", "acc_norm"].headline
    assert roll_up(tasks, groups=read_record(tmp_path)["groups"])["pair"] == pytest.approx(
        scores["pair", "acc_norm"].value
    )


def test_scores_with_different_shots_are_not_mixed(model_folder, task_data, tmp_path, capsys, no_pictures):
    members = ["clutrr", {"task": "piqa", "num_fewshot": 0}]
    group = {"group": "pair", "task": members, "aggregate_metric_list": [{"metric": "acc"}]}
    (tmp_path / "pair.yaml").write_text(json.dumps(group))
    options = {"task_data": task_data, "tasks": [f"{tmp_path}/pair.yaml"], "num_fewshot": 2, "loops": 2}
    scores = evaluate(EvalRequest(model=model_folder, out=tmp_path, **options))

    assert {(score.task, score.shots) for score in scores if score.kind != "difficulty"} == {("clutrr", 2), ("piqa", 0)}
    warnings = capsys.readouterr().err
    for caveat in ("pair: has no mean", "piqa: defined as zero-shot", "clutrr: shots come from the scored split"):
        assert caveat in warnings


def test_the_loss_and_bits_per_byte_of_any_text(save_model, tokenizer_file, tmp_path, capsys):
    texts = ["the cold river", "Café ☕ under a stone", " ".join(["the red bird sees light"] * 8)]
    (tmp_path / "a,b.csv").write_text("\n".join(["body", *texts, "left out"]), "gb18030")
    folder = save_model(max_position_embeddings=24)
    options = ["--text", tmp_path / "a,*.csv", "--text-column=body", "--text-encoding=gb18030"]
    options += ["--limit=3", "--loops=3", "--nproc=1"]
    with patch("pipeline.tracking.try_sync"):
        assert looped("eval", folder, *options, "--out", tmp_path / "out") == 0

    model, tokenizer, nats, count = load_model(folder), load_tokenizer(tokenizer_file), 0, 0
    for text in texts:
        ids = torch.tensor([tokenizer.token_to_id(EOS), *tokenizer.encode(text).ids])
        for first in range(1, len(ids), 24):  # each window scores what is new, with as much before it as fits
            end = min(first + 24, len(ids))
            logits = model(ids[None, max(end - 25, 0) : end - 1], loops=3).logits[0, first - end :]
            nats += torch.nn.functional.cross_entropy(logits, ids[first:end], reduction="sum").item()
        count += len(ids) - 1
    assert len(ids) > 25
    scores = by_name(tmp_path / "out", 3)
    assert scores["text", "loss"].value == pytest.approx(nats / count, rel=1e-5)
    bits = scores["text", "bits_per_byte"]
    assert bits.value == pytest.approx(nats / math.log(2) / len("".join(texts).encode()), rel=1e-5)
    assert (bits.headline, bits.lower_is_better, bits.partial, bits.n) == (True, True, True, 3)
    assert f"{bits.value:.4f} ±" in capsys.readouterr().out


def test_an_answer_stops_at_any_of_an_imported_models_end_tokens(save_model, tmp_path, no_pictures):
    for name in ("gsm8k", "gsm8k.fewshot"):
        write_rows(tmp_path / f"{name}.jsonl", [{"question": "the red bird", "answer": "#### 1"}])
    options = {"tasks": [short_gsm8k(tmp_path, ["never"], 6)], "task_data": tmp_path, "num_fewshot": 0, "loops": 1}
    answers = []
    for ends in ([], list(range(VOCABULARY))):
        evaluate(EvalRequest(model=save_model(lineage={"end_tokens": ends}), out=tmp_path / "out", **options))
        answers += [row["text"] for row in items(tmp_path / "out", "gsm8k", 1)]
    assert answers[0] and not answers[1]
