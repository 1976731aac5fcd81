"""What the makers of the fixtures share. Unlike the tests, it may use the releases' internal names."""

import json
import os
import pkgutil
import random
import shutil
import sys
import tarfile
from collections.abc import Iterable
from dataclasses import asdict, fields, is_dataclass
from importlib import import_module
from pathlib import Path

from tests.commands import looped
from tests.release import stored, surface
from tests.release.many_configs import SOURCE

TINY = {
    "model.family": "qwen",
    "model.hidden_size": 16,
    "model.intermediate_size": 24,
    "model.num_attention_heads": 2,
    "model.num_key_value_heads": 1,
    "model.head_dim": 8,
    "model.vocab_size": 320,
    "train.global_batch": 8,
    "train.precision": "fp32",
    "train.compile": False,
    "train.validate_sequences": 4,
}
FACTS = {"cat": "fish", "hen": "corn", "cow": "grass", "fox": "eggs", "bee": "honey", "owl": "mice"}


def run(*arguments):
    assert looped(*arguments) == 0, arguments


def record(release, name, content):
    """One line for each entry of each section, which keeps the files short and their diffs readable."""

    def lines(value, depth):
        if not isinstance(value, dict) or not value or depth == 2:
            return json.dumps(value, ensure_ascii=False)
        entries = (f"{' ' * (depth + 1)}{json.dumps(key)}: {lines(each, depth + 1)}" for key, each in value.items())
        return "{\n" + ",\n".join(entries) + f"\n{' ' * depth}}}"

    (release.folder / f"{name}.json").write_text(lines(content, 0) + "\n")


def write_lines(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_text_and_tasks():
    rng = random.Random(0)

    def sentence():
        animal, place = rng.choice(list(FACTS)), rng.choice(["barn", "wood", "field"])
        return f"The {rng.choice(['old', 'red', 'shy'])} {animal} eats {FACTS[animal]} in the {place}."

    write_lines(Path("text.jsonl"), ({"text": " ".join(sentence() for _ in range(5))} for _ in range(200)))
    tasks = {"sciq": [], "arc_easy": [], "piqa": []}
    for index, animal in enumerate([*FACTS] * 2):
        question, right = f"The {('old', 'shy')[index // 6]} {animal} eats?", FACTS[animal]
        wrong = rng.sample([food for food in FACTS.values() if food != right], 3)
        four, two = rng.sample([right, *wrong], 4), rng.sample([right, wrong[0]], 2)
        distractors = {f"distractor{number}": food for number, food in enumerate(wrong, 1)}
        tasks["sciq"].append({"support": "", "question": question, "correct_answer": right, **distractors})
        choices = {"text": four, "label": list("ABCD")}
        tasks["arc_easy"].append({"question": question, "choices": choices, "answerKey": "ABCD"[four.index(right)]})
        tasks["piqa"].append({"goal": question, "sol1": two[0], "sol2": two[1], "label": two.index(right)})
    for name, rows in tasks.items():
        write_lines(Path("tasks", f"{name}.jsonl"), rows)


def slim(runs, *kept):
    """Drop what is large or describes this machine. Records list their pictures, so those only shrink."""
    from PIL import Image

    for path in runs.glob("*/checkpoints"):
        if path.parent not in kept:
            shutil.rmtree(path)
    for path in runs.glob("*/attempts/*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"host": "node0"}, indent=2))
    for path in runs.glob("studies/*/report/*"):
        if path.suffix != ".csv":
            path.unlink()
    for path in [*runs.rglob("*.png"), *runs.rglob("*.pdf")]:
        Image.new("1", (1, 1)).save(path)
    for path in list(runs.rglob("*.lock")):
        path.unlink()


def pack(release, name, *paths):
    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(release.folder / f"{name}.tar.xz", "w:xz", preset=9) as archive:
        for path in paths:
            archive.add(path, filter=anonymous)


def describe_python(packages, documented):
    from pydantic import BaseModel

    names = [f"{name}:{each}" for name in packages for each in import_module(name).__all__] + documented.split()
    found = {}
    for name in names:
        thing = pkgutil.resolve_name(name)
        if name.endswith(":ModelConfig"):  # its defaults follow from the family, and are recorded with the keys
            found[name] = {"attributes": [field.name for field in fields(thing)]}
        elif isinstance(thing, type) and issubclass(thing, BaseModel):
            found[name] = {"attributes": list(thing.model_fields)}
        elif callable(thing):
            found[name] = {"parameters": surface.parameters(thing)}
            if is_dataclass(thing):
                found[name]["attributes"] = [field.name for field in fields(thing)]
        else:
            found[name] = {"members": list(thing) if isinstance(thing, Iterable) else []}
    return found


def record_run_folders(release):
    """By the resolved keys, so that a built-in config may change without this record becoming wrong."""
    from pipeline.study.arms import is_study, load_study  # noqa: I001 (the last module is the releases' alone)
    from pipeline.study.lookup import load_config
    from pipeline.train.naming import run_dir

    configs, built_in = [], {}
    for path in sorted((SOURCE / "configs").glob("*/*.yaml")):
        name = f"{path.parent.name}/{path.stem}"
        if is_study(path):
            study = load_study(path)
            configs += [config for _, config in study.runs()]
            built_in[path.stem] = [arm.name for arm in study.arms]
        elif path.parent.name != "data":
            configs.append(load_config(name, {}))
            built_in[name] = []
    resolved = {}
    for config in configs:
        sections = config.model_dump(exclude={"format_version", "plugins"})
        keys = {f"{section}.{key}": value for section in sections for key, value in sections[section].items()}
        resolved[run_dir(config).name] = keys
    common = resolved[run_dir(load_config("qwen/4x7", {})).name]
    changes = {name: {key: each[key] for key in each if each[key] != common[key]} for name, each in resolved.items()}
    record(release, "run_folders", {"common": common, "folders": changes, "built_in": built_in})


def record_surface(release, kinds, variants, python):
    """`kinds` has the settings classes by the name that the tests give them."""
    from pipeline import ModelConfig

    os.chdir(SOURCE)
    settings = {name: surface.keys(kind) for name, kind in kinds.items()}
    flags = {}
    for command, described in surface.commands().items():
        word = command.removeprefix("looped ").split()[0]
        behind = settings.get({"eval": "evaluate", "data": "data recipe"}.get(word, word), {})
        for flag, each in described.items():
            # A flag that defaults to None leaves the choice to its settings, and may as well state it.
            stated = behind.get(flag.lstrip("-").replace("-", "_")) if each["default"] is None else None
            flags[f"{command} {flag}"] = each | ({} if stated in (None, surface.REQUIRED) else {"means": stated})
    models = [(family, variant) for family in ("qwen", "llama") for variant in variants]
    content = {
        "commands": list(surface.commands()),
        "flags": flags,
        "keys": settings,
        "model": {
            " ".join(each): asdict(ModelConfig(family=each[0], variant=each[1], layout="2x4")) for each in models
        },
        "make_targets": surface.make_targets(),
        "make_variables": {
            name: value for name, value in surface.make_variables().items() if name not in ("BIN", "INSTALLED")
        },
        "launch_variables": {
            name: value for name, value in surface.launch_variables().items() if name != "LOOPED_STOP_FILE"
        },
        "python": python,
    }
    record(release, "surface", content)
    record_run_folders(release)


def type_into_store(runs, is_wanted):
    """Give one run what a user would type in MLflow's UI."""
    client = stored.mlflow_client(runs)
    (typed_in,) = (each["id"] for each in stored.mlflow_runs(runs) if is_wanted(each))
    client.set_tag(typed_in, "verdict", "keep")
    client.set_tag(typed_in, "mlflow.note.content", "The one for the paper.")
    client.update_run(typed_in, name="my favourite")


def make(release, code_state, makers):
    """Run the makers that the command line names, or else all."""
    if not (code_state["commit"] or "").startswith(release.commit) or code_state["diff"]:
        sys.exit(f"{SOURCE} is not a clean checkout of {release.commit}; put one first on PYTHONPATH")
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "MLFLOW_DISABLE_TELEMETRY": "true"}
    os.environ["LOGNAME"] = "researcher"  # MLflow's runs carry the user's name
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    release.folder.mkdir(exist_ok=True)
    for part in sys.argv[1:] or makers:
        makers[part]()
