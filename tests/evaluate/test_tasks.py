"""Finding tasks and reading their data."""

import json

import numpy as np
import pytest

from looped_common.errors import UserError
from pipeline.evaluate.catalog import BBH_DEFAULT, BBH_MULTIPLE_CHOICE, SIZES
from pipeline.evaluate.lookup import find_definitions
from pipeline.evaluate.sources import check_files, fetch_tasks
from pipeline.evaluate.tasks import load_tasks
from tests.commands import looped
from tests.evaluate.samples import read_rows, write_rows

PIQA = {"goal": "Boil café water\u2028fast", "sol1": "heat", "sol2": "cool", "label": 0}


def load(folder, *names, subtasks=()):
    return load_tasks(find_definitions(names, subtasks), folder, None)


def test_the_wording_of_our_own_tasks(tmp_path):
    story = {"story": "[Ann] met her son, [Bob].", "query": "('Ann', 'Bob')", "target_text": "son"}
    write_rows(tmp_path / "clutrr.jsonl", [story | {"task_name": "task_1.10"}])
    proof = {"theory": "Bob is red.", "question": "Bob is big.", "answer": "Unknown", "QDep": 2, "config": "depth-5"}
    others = [proof | {"config": "depth-3"}, proof | {"id": "AttNeg-CWA-D5-1"}]
    write_rows(tmp_path / "proofwriter.jsonl", [*others, proof])
    write_rows(tmp_path / "bbh" / "snarks.jsonl", [{"input": "(C) or?\nOptions:\n(A) x (D)\n(B) y", "target": "(B)"}])

    (kin,), (logic,), (snark,) = (t.items for t in load(tmp_path, "clutrr", "proofwriter", "bbh", subtasks=["snarks"]))
    question = "Ann met her son, Bob.\nQuestion: How is Bob related to Ann?\nAnswer: Bob is Ann's"
    assert (kin.pairs[kin.golds[0]], len(kin.pairs), kin.difficulty) == ((question, " son"), 18, 10)
    question = "Bob is red.\nQuestion: Bob is big. True, False, or Unknown?\nAnswer:"
    assert logic.pairs == [(question, " True"), (question, " False"), (question, " Unknown")]
    assert (logic.golds, logic.difficulty) == ([2], 2)
    assert ([choice for _, choice in snark.pairs], snark.golds) == ([" (A)", " (B)"], [1])


def test_the_real_tasks_are_whole_unless_bbh_is_cut(real_data):
    assert not any(task.partial for task in load(real_data / "tasks", "openbookqa", "bbh", subtasks=BBH_DEFAULT))
    assert [task.partial for task in load(real_data / "tasks", "openbookqa", "bbh", subtasks=["snarks"])] == [0, 1]


def test_a_snapshot_never_stands_for_another_source(tmp_path):
    def definitions(rows):
        write_rows(tmp_path / rows, [{"q": rows, "options": ["a", "b"], "a": 0}])
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(tmp_path / rows)}}}
        wording = {"doc_to_text": "q", "doc_to_choice": "options", "doc_to_target": "a", "test_split": "test"}
        (tmp_path / "mine.yaml").write_text(
            json.dumps({"task": "mine", "output_type": "multiple_choice"} | source | wording)
        )
        return find_definitions([str(tmp_path / "mine.yaml")], [])

    for _ in range(2):
        fetch_tasks(definitions("old.jsonl"), tmp_path / "snapshot")
    for use in (fetch_tasks, check_files):
        with pytest.raises(UserError, match=r"mine\.jsonl: was fetched from another source"):
            use(definitions("new.jsonl"), tmp_path / "snapshot")


def test_the_real_bbh_has_four_malformed_items(real_data):
    tasks = load(real_data / "tasks", "bbh", subtasks=BBH_MULTIPLE_CHOICE)
    broken = [task.name for task in tasks for item in task.items if not item.golds or len(item.pairs) < 2]
    assert sorted(broken) == ["bbh/movie_recommendation", "bbh/ruin_names", "bbh/ruin_names", "bbh/snarks"]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n\r\n"), ("utf-8", "\r")])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    write_rows(tmp_path / "clean" / "piqa.jsonl", [PIQA, PIQA])
    (tmp_path / "piqa.jsonl").write_bytes(newline.join([json.dumps(PIQA, ensure_ascii=False)] * 2).encode(encoding))
    assert load(tmp_path, "piqa") == load(tmp_path / "clean", "piqa")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([], "piqa.jsonl: has no rows"),
        ([PIQA, "{oops"], "piqa.jsonl, line 2: not valid JSON"),
        ([[PIQA]], "line 1: not a JSON object"),
        ([{"goal": "x", "sol1": "y", "label": 0}], "line 1: column 'sol2' is missing"),
        ([PIQA, "", PIQA | {"goal": None}], "line 3: column 'goal' is missing or null"),
        ([PIQA, PIQA | {"label": "1"}], "line 2: column 'label' must be a whole number, not \"1\""),
        ([PIQA | {"goal": ["Boil"]}], "line 1: column 'goal' must be text in quotes"),
        ([PIQA | {"id": 1}, PIQA | {"id": "2"}], "column 'id' must hold one type"),
        ([PIQA | {"label": -1}], "no answer is among its item's choices"),
    ],
)
def test_bad_files(tmp_path, lines, message):
    (tmp_path / "piqa.jsonl").write_text("\n".join(x if isinstance(x, str) else json.dumps(x) for x in lines))
    with pytest.raises(UserError, match=message):
        load(tmp_path, "piqa")


def test_a_row_that_cannot_be_worded_is_named(task_data, tmp_path):
    rows = read_rows(task_data / "winogrande.jsonl")
    rows[2]["sentence"] = "There is no blank."
    write_rows(tmp_path / "winogrande.jsonl", rows)
    with pytest.raises(UserError, match=r"winogrande\.jsonl, line 3: does not fit"):
        load(tmp_path, "winogrande")


def test_a_list_saved_as_text_is_not_one_choice_for_each_character(task_data, tmp_path):
    rows = [row | {"endings": str(row["endings"])} for row in read_rows(task_data / "hellaswag.jsonl")]
    write_rows(tmp_path / "hellaswag.jsonl", rows)
    with pytest.raises(UserError, match="line 1: column 'endings' must be a list"):
        load(tmp_path, "hellaswag")


def test_the_real_files_have_the_published_sizes(real_data):
    assert {task: len((real_data / "tasks" / f"{task}.jsonl").read_bytes().splitlines()) for task in SIZES} == SIZES


def test_missing_files(tmp_path):
    with pytest.raises(UserError, match=r"lacks piqa\.jsonl, bbh/snarks\.jsonl"):
        load(tmp_path, "piqa", "bbh", subtasks=["snarks"])
    with pytest.raises(UserError, match="no such folder"):
        load(tmp_path / "absent", "piqa")


def test_a_task_file_replaces_the_task_of_its_name(task_data, tmp_path):
    definition = {"task": "piqa", "output_type": "multiple_choice", "test_split": "test", "doc_to_target": "label"}
    definition |= {"doc_to_text": "How to {{goal}}?", "doc_to_choice": "{{[sol1, sol2]}}"}
    path = tmp_path / "mine.yaml"
    path.write_text(json.dumps(definition))
    (task,) = load(task_data, str(path), "piqa")
    assert task.items[0].pairs[0][0] == f"How to {read_rows(task_data / 'piqa.jsonl')[0]['goal']}?"
    (stock,), (again,) = load(task_data, "piqa"), load(task_data, "piqa")
    assert task.sha256 == stock.sha256 and task.prompt_hash != stock.prompt_hash == again.prompt_hash

    for change, message in [({"task": "overall"}, "one name"), ({"unsafe_code": True}, "as code")]:
        path.write_text(json.dumps(definition | change))
        with pytest.raises(UserError, match=message):
            load(task_data, str(path))
    with pytest.raises(UserError, match=r"absent\.yaml: cannot be loaded"):
        load(task_data, str(tmp_path / "absent.yaml"))


@pytest.mark.parametrize(("metric", "lengths"), [("acc", [1, 1]), ("acc_norm", [3, 8])])
def test_varying_contexts_are_normalised_only_where_the_harness_does_it(tmp_path, metric, lengths):
    definition = {"task": "cloze", "output_type": "multiple_choice", "test_split": "test", "doc_to_text": "label"}
    definition |= {"doc_to_choice": "starts", "doc_to_target": "end", "metric_list": [{"metric": metric}]}
    (tmp_path / "cloze.yaml").write_text(json.dumps(definition))
    write_rows(tmp_path / "cloze.jsonl", [{"starts": ["Ann", "The bird"], "end": "sings.", "label": 1}])
    ((item,),) = (task.items for task in load(tmp_path, str(tmp_path / "cloze.yaml")))
    assert (item.pairs, item.golds, item.lengths) == ([("Ann", " sings."), ("The bird", " sings.")], [1], lengths)


def test_other_harness_tasks_work_by_name(task_data, tmp_path):
    write_rows(tmp_path / "boolq.jsonl", [{"passage": "Ice is cold.", "question": "is ice cold", "label": 1}])
    (boolq,) = load(tmp_path, "boolq")
    assert boolq.items[0].pairs[1] == ("Ice is cold.\nQuestion: is ice cold?\nAnswer:", " yes")
    assert (boolq.items[0].golds, boolq.headline) == ([1], "acc")

    refused = {
        "helaswag": "unknown task 'helaswag'; did you mean 'hellaswag'",
        "humaneval": "runs the model's output as code",
        "mmmu_val": "needs images or audio",
        "bbh/snarks": "--bbh-subtasks",
    }
    for name, message in refused.items():
        with pytest.raises(UserError, match=message):
            load(task_data, name)


@pytest.mark.slow
def test_every_name_in_the_harness_is_found(task_data):
    from lm_eval.tasks import TaskManager

    from pipeline.evaluate.lookup import _words_by_folder

    assert [task.name for task in load(task_data, "ai2_arc")] == ["arc_challenge", "arc_easy"]
    index, words = TaskManager().task_index, _words_by_folder()
    named = {name: name if entry.yaml_path else min(entry.tags) for name, entry in index.items()}
    folders = {name: next(filter(words.__contains__, index[task].yaml_path.parents)) for name, task in named.items()}
    assert [name for name, folder in folders.items() if name not in words[folder]] == []


def test_a_snapshot_has_the_split_that_shots_come_from(tmp_path):
    files = {split: str(tmp_path / f"{split}.jsonl") for split in ("test", "train")}
    for split in files:
        write_rows(tmp_path / f"{split}.jsonl", [{"q": f"{split} {n}", "a": "yes"} for n in range(3)])
    definition = {"task": "mine", "output_type": "loglikelihood", "doc_to_text": "q", "doc_to_target": "a"}
    definition |= {"dataset_path": "json", "dataset_kwargs": {"data_files": files, "cache_dir": str(tmp_path)}}
    definition |= {"test_split": "test", "training_split": "train", "fewshot_config": {"sampler": "first_n"}}
    (path := tmp_path / "mine.yaml").write_text(json.dumps(definition))
    plain, with_shots = (find_definitions([str(path)], [], shots) for shots in (None, 2))

    fetch_tasks(plain, tmp_path / "snapshot")
    with pytest.raises(UserError, match=r"lacks mine\.fewshot\.jsonl"):
        check_files(with_shots, tmp_path / "snapshot")
    assert looped("fetch-tasks", tmp_path / "snapshot", "--tasks", path) == 0
    (task,) = load_tasks(with_shots, tmp_path / "snapshot", None)
    assert task.items[1].pairs[0] == ("train 0 yes\n\ntrain 1 yes\n\ntest 1", "yes")


def test_the_harnesses_groups_and_tasks_written_in_python_are_found(tmp_path):
    subjects = find_definitions(["mmlu"], [], shots=5)
    assert (len(subjects), {(each.shots, each.shot_split) for each in subjects}) == (57, {(5, "dev")})
    (anatomy,) = (each for each in subjects if each.name == "mmlu_anatomy")
    assert anatomy.groups == (("mmlu_stem", ("acc",), True), ("mmlu", ("acc",), True))

    write_rows(tmp_path / "fda.jsonl", [{"text": "Name: ", "value": "Ann"}, {"text": "Town:", "value": "Oslo"}])
    (fda,) = load(tmp_path, "fda")
    _, metrics = fda.grade(["It is ann.", "Bergen"], failed=np.zeros(2, bool))
    assert (fda.items[0].pairs[0][0], fda.headline, metrics["contains"].estimate.value) == ("Name:", "contains", 0.5)
