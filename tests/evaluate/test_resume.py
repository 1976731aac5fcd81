"""Stored work is reused when it may be, and only then."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

from looped_common.charts import save_figure
from looped_common.errors import UserError
from pipeline.evaluate import EvalRequest, evaluate, is_up_to_date, read_record
from pipeline.evaluate.answers import answer
from pipeline.evaluate.scorer import Scorer
from pipeline.runtime.run_folder import RunFolder
from pipeline.runtime.scores import read_checkpoint_scores
from tests.convert.samples import looped
from tests.evaluate.samples import read_rows, write_rows


@pytest.fixture
def options(model_folder, task_data, tmp_path, no_pictures):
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


def test_so_is_a_second_launch_before_the_first_one_has_its_ranks(options, monkeypatch):
    arguments = [*EvalRequest(**options).arguments(), "--nproc=2"]
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setattr("pipeline.runtime.devices.run_on_ranks", lambda *_: looped(*arguments))
    with pytest.raises(UserError, match="out: is in use by process"):
        looped(*arguments)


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
        (model / "checks.json").unlink()  # whose probe would refuse it
    elif what == "tokenizer":
        edit_json(model / "tokenizer.json", lambda tokenizer: tokenizer["model"].update(merges=[]))
    elif what == "precision":
        options["precision"] = "bf16"
    else:
        change = {"goal": "red light"} if what == "text" else {"label": 1}
        write_rows(piqa, [row | change for row in read_rows(piqa)])

    assert not is_up_to_date(EvalRequest(**options))
    assert before != run(options) == run(options, out=tmp_path / "fresh")


def test_force_scores_everything_again(options, scored):
    run(options)
    assert not is_up_to_date(EvalRequest(**options, force=True))
    run(options, force=True)
    assert scored == [[1, 3]] * 6
    assert is_up_to_date(EvalRequest(**options))


def test_shots_and_text_count_among_the_inputs(options, tmp_path):
    shots, text = options["task_data"] / "piqa.fewshot.jsonl", tmp_path / "notes.txt"
    write_rows(shots, read_rows(options["task_data"] / "piqa.jsonl"))
    text.write_text("the river")
    options |= {"tasks": "piqa", "num_fewshot": 2, "text": text}
    before = run(options)
    assert is_up_to_date(EvalRequest(**options))
    for change in ({"num_fewshot": None}, {"num_fewshot": 1}, {"fewshot_seed": 1}, {"text": None}):
        assert not is_up_to_date(EvalRequest(**options | change))
    for path in (shots, text):
        path.write_text(path.read_text().replace("the", "a"))
        assert not is_up_to_date(EvalRequest(**options))
        assert before != (before := run(options))


@pytest.mark.parametrize("shots", [None, 2])
def test_a_record_from_before_shots_holds_only_for_a_zero_shot_task(options, tmp_path, shots):
    task = {"task": "piqa", "output_type": "multiple_choice", "test_split": "test", "num_fewshot": shots}
    task |= {"doc_to_text": "goal", "doc_to_choice": ["red", "blue"], "doc_to_target": "label"}
    (tmp_path / "mine.yaml").write_text(json.dumps(task))
    run(options := options | {"tasks": str(tmp_path / "mine.yaml")})
    edit_json(options["out"] / "evaluation.json", lambda record: [record.pop(key) for key in ("shots", "code")])
    assert is_up_to_date(EvalRequest(**options)) == (shots is None)


def test_generated_answers_are_stored_by_loop_count(options, tmp_path, monkeypatch):
    (tmp_path / "say.yaml").write_text(
        "task: sciq\ntest_split: test\ndoc_to_text: question\ndoc_to_target: support\n"
        "generation_kwargs: {max_gen_toks: 4}\n"
    )
    run(options := options | {"tasks": str(tmp_path / "say.yaml")})
    fresh, asked = run(options, loops="1-3", out=tmp_path / "fresh"), []
    monkeypatch.setattr(
        "pipeline.evaluate.task_requests.answer", lambda *given: asked.append(given[-1]) or answer(*given)
    )
    assert run(options, loops="1-3") == fresh
    assert asked == [[2]]


def test_every_kept_checkpoint_is_scored(options, save_model, shards, scored, tmp_path, monkeypatch):
    folder = RunFolder(tmp_path / "run")
    folder.create({"id": "x", "steps": 30}, {})

    def save(place, step):
        return save_model(place, seed=step, lineage={"run_id": "x", "step": step, "tokens": 100 * step})

    def curve():
        rows = read_checkpoint_scores(options["out"])
        return {(s.step, s.tokens): s.value for s in rows if (s.task, s.loops) == ("validation", 3)}

    def alone(model):
        return evaluate(EvalRequest(model=model, data=shards, loops=3, out=tmp_path / "alone"))[0].value

    options |= {"tasks": "piqa", "data": shards, "checkpoints": True}
    with pytest.raises(UserError, match="is not a run's folder"):
        run(options)
    options["model"] = folder.path
    expected = {(step, 100 * step): alone(save(folder.checkpoint(step), step)) for step in (10, 20)}
    run(options)  # while it trains
    assert (curve(), len(scored)) == (pytest.approx(expected), 2)

    shutil.rmtree(folder.checkpoint(10))
    assert is_up_to_date(EvalRequest(**options))
    save(folder.checkpoint(30), 30)
    expected[30, 3000] = alone(save(folder.model, 30))
    assert not is_up_to_date(EvalRequest(**options))
    monkeypatch.setattr("pipeline.evaluate.figures.save_figure", save_figure)
    run(options, model=folder.model)
    assert (curve(), len(scored)) == (pytest.approx(expected), 3)
    assert read_record(options["out"])["lineage"]["step"] == 30
    assert (options["out"] / "checkpoints.png").read_bytes().startswith(b"\x89PNG")


def test_a_checkpoint_that_training_deletes_meanwhile_is_left_out(options, save_model, tmp_path, monkeypatch):
    folder, logprobs = RunFolder(tmp_path / "run"), Scorer.logprobs
    folder.create({"id": "x", "steps": 30}, {})
    for step in (5, 10, 20):
        save_model(folder.checkpoint(step), {"run_id": "x", "step": step, "tokens": step})
    monkeypatch.setattr(
        Scorer, "logprobs", lambda *given: shutil.rmtree(folder.checkpoint(10), True) or logprobs(*given)
    )
    run(options, model=folder.path, tasks="piqa", checkpoints=True)
    assert {score.step for score in read_checkpoint_scores(options["out"])} == {5, 20}
