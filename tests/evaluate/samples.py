"""Made-up items with the columns of the real data sets."""

import json
import random

from pipeline.evaluate.catalog import BBH_MULTIPLE_CHOICE

EOS, VOCABULARY = "<|endoftext|>", 400
WORDS = ("the", "a", "red", "cold", "river", "stone", "bird", "sees", "moves", "under", "light", "water", "is", "not")
WORD_ANSWERS = {
    "boolean_expressions": ("True", "False"),
    "causal_judgement": ("Yes", "No"),
    "formal_fallacies": ("valid", "invalid"),
    "navigate": ("Yes", "No"),
    "sports_understanding": ("yes", "no"),
    "web_of_lies": ("Yes", "No"),
}


def sentence(rng, most=8):
    return " ".join(rng.choices(WORDS, k=rng.randint(most // 4 + 1, most)))


def _lettered(rng, key, letters="ABCD"):
    choices = {"text": [sentence(rng, 4) for _ in letters], "label": list(letters)}
    return {key: sentence(rng), "choices": choices, "answerKey": rng.choice(letters)}


def _bbh(rng, subtask):
    if subtask in WORD_ANSWERS:
        return {"input": sentence(rng), "target": rng.choice(WORD_ANSWERS[subtask])}
    letters = "ABCD"[: rng.randint(2, 4)]
    options = "".join(f"\n({letter}) {sentence(rng, 3)}" for letter in letters)
    return {"input": f"{sentence(rng)}?\nOptions:{options}", "target": f"({rng.choice(letters)})"}


def sample_rows(rng, index):
    sciq = ("support", "question", "distractor1", "distractor2", "distractor3", "correct_answer")
    return {
        "sciq": {key: sentence(rng, 5) for key in sciq},
        "arc_easy": _lettered(rng, "question"),
        "arc_challenge": _lettered(rng, "question", "ABCDE"[: 3 + index % 3]),
        "openbookqa": _lettered(rng, "question_stem"),
        "commonsense_qa": _lettered(rng, "question", "ABCDE"),
        "piqa": {"goal": sentence(rng), "sol1": sentence(rng), "sol2": sentence(rng), "label": index % 2},
        "winogrande": {
            "sentence": f"{sentence(rng)} _ {sentence(rng)}.",
            "option1": "Ann",
            "option2": "the bird",
            "answer": rng.choice("12"),
        },
        "hellaswag": {
            "activity_label": "Rowing",
            "ctx_a": f"[header] {sentence(rng)} [title] {sentence(rng)}.",
            "ctx_b": "he",
            "endings": [f"[step] {sentence(rng)}" for _ in range(4)],
            "label": rng.choice("0123"),
        },
        "proofwriter": {
            "id": f"AttNeg-OWA-D5-{index // 3}",
            "theory": f"{sentence(random.Random(index // 3), 30)}.",
            "question": f"{sentence(rng, 4)}.",
            "answer": ("True", "True", "False", "Unknown")[index % 4],
            "QDep": index % 3,
            "config": "depth-5",
        },
        "clutrr": {
            "story": f"[Ann] {sentence(rng)} [Bob].",
            "query": "('Ann', 'Bob')",
            "target_text": rng.choice(("son", "uncle", "father-in-law")),
            "task_name": f"task_1.{(2, 10)[index % 2]}",
        },
        **{f"bbh/{subtask}": _bbh(rng, subtask) for subtask in BBH_MULTIPLE_CHOICE},
    }


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_tasks(folder, count=8):
    rng = random.Random(2)
    samples = [sample_rows(rng, index) for index in range(count)]
    for number, task in enumerate(samples[0]):
        # Subtasks of unequal size tell a mean of subtasks from a mean of items.
        kept = samples[: 2 + number % 3] if task.startswith("bbh/") else samples
        write_rows(folder / f"{task}.jsonl", [sample[task] for sample in kept])
    return folder


def short_gsm8k(folder, until, most_tokens):
    from lm_eval.tasks import __file__ as harness

    settings = {"task": "gsm8k", "include": harness.replace("__init__.py", "gsm8k/gsm8k.yaml")}
    settings["generation_kwargs"] = {"until": until, "max_gen_toks": most_tokens, "do_sample": False}
    (folder / "gsm8k.yaml").write_text(json.dumps(settings))
    return str(folder / "gsm8k.yaml")
