"""Stored work is reused when it may be, and only then."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

from looped_common.errors import UserError
from pipeline.evaluate import EvalRequest, evaluate, is_up_to_date
from pipeline.evaluate.scorer import Scorer
from tests.evaluate.samples import read_rows, write_rows


@pytest.fixture
def options(model_folder, task_data, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.evaluate.run.draw_curves", lambda *_: None)  # most of these tests' time
    model, data = shutil.copytree(model_folder, tmp_path / "model"), shutil.copytree(task_data, tmp_path / "tasks")
    return {"model": model, "task_data": data, "tasks": "piqa,sciq,arc_easy", "loops": "1,3", "out": tmp_path / "out"}


@pytest.fixture
def scored(monkeypatch):
    """The loop counts of each piece scored. `scored.stop_at` interrupts the run."""

    class Calls(list):
        stop_at = None

    calls, logprobs = Calls(), Scorer.logprobs

    def watched(self, trees, loop_counts):
        if len(calls) == calls.stop_at:
            raise KeyboardInterrupt
        calls.append(list(loop_counts))
        return logprobs(self, trees, loop_counts)

    monkeypatch.setattr(Scorer, "logprobs", watched)
    return calls


def run(options, **changes):
    request = EvalRequest(**options | changes)
    evaluate(request)
    return pq.read_table(request.out / "items.parquet")


def test_an_interrupted_evaluation_continues(options, scored, tmp_path):
    scored.stop_at = 2
    with pytest.raises(KeyboardInterrupt):
        run(options)
    assert not is_up_to_date(EvalRequest(**options))
    scored.stop_at = None
    resumed = run(options)
    assert len(scored) == 3
    assert is_up_to_date(EvalRequest(**options))
    assert resumed == run(options, out=tmp_path / "uninterrupted")


def test_only_new_loop_counts_new_tasks_and_damaged_pieces_are_scored(options, scored, tmp_path):
    run(options)
    scored.clear()
    wider = {"loops": "1-4", "tasks": "piqa,sciq,arc_easy,clutrr"}
    run(options, **wider)
    assert sorted(scored) == [[1, 2, 3, 4], [2, 4], [2, 4], [2, 4]]

    scored.clear()
    piece = next((options["out"] / "work").iterdir())
    piece.write_bytes(piece.read_bytes()[:100])
    repaired = run(options, **wider)
    assert scored == [[1, 2, 3, 4]]
    assert repaired == run(options, **wider, out=tmp_path / "fresh")


def test_a_second_writer_is_refused(options, monkeypatch):
    monkeypatch.setattr(Scorer, "logprobs", lambda *_: run(options, loops="2"))
    with pytest.raises(UserError, match="out: is in use by process"):
        run(options)


@pytest.mark.parametrize("edited", ["base", "wording.py"])
def test_a_task_file_counts_with_all_that_it_refers_to(options, tmp_path, edited):
    (tmp_path / "mine.yaml").write_text("include: base\ntask: piqa\n")
    (tmp_path / "base").write_text(
        "output_type: multiple_choice\ntest_split: test\ndoc_to_text: !function wording.ask\n"
        "doc_to_choice: ['red', 'blue']\ndoc_to_target: label\n"
    )
    (tmp_path / "wording.py").write_text("def ask(doc):\n    return doc['goal'] + ' red'\n")
    options["tasks"] = str(tmp_path / "mine.yaml")
    run(options)
    assert is_up_to_date(EvalRequest(**options))
    (tmp_path / edited).write_text((tmp_path / edited).read_text().replace("red", "green"))
    assert not is_up_to_date(EvalRequest(**options))


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize("what", ["weights", "config", "tokenizer", "precision", "text", "label"])
def test_stale_work_is_never_used(options, save_model, tmp_path, what):
    options |= {"tasks": "piqa", "precision": "fp32"}
    before = run(options)
    model, piqa = options["model"], options["task_data"] / "piqa.jsonl"
    if what == "weights":
        save_model(model, history="channel", seed=1)
    elif what == "config":
        edit_json(model / "config.json", lambda config: config.update(rope_theta=10.0))
    elif what == "tokenizer":
        edit_json(model / "tokenizer.json", lambda tokenizer: tokenizer["model"].update(merges=[]))
    elif what == "precision":
        options["precision"] = "bf16"
    else:
        change = {"goal": "red light"} if what == "text" else {"label": 1}
        write_rows(piqa, [row | change for row in read_rows(piqa)])

    assert not is_up_to_date(EvalRequest(**options))
    assert before != run(options) == run(options, out=tmp_path / "fresh")
