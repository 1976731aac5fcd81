"""What MLflow should hold for a run, an average, an evaluation or a study, read from its folder as plain data."""

import json
import math
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from looped_common.errors import UserError
from looped_common.files import read_json, sha256_json
from looped_common.settings import flatten
from looped_common.tables import markdown_table, markdown_text
from pipeline.evaluate.catalog import TEXT
from pipeline.runtime import scores
from pipeline.runtime.finder import MARKS, Kind, kind_of
from pipeline.runtime.results import Result, Status
from pipeline.runtime.run_folder import Attempt, RunFolder
from pipeline.runtime.scores import RECORD, CheckpointScore, Score, read_record
from pipeline.runtime.study_folder import Member, StudyFolder
from pipeline.runtime.weights import CONFIG

Source = tuple[Kind, Path]
NOTE = "mlflow.note.content"
RUN_FILES = ["config.yaml", "data_manifest.json", "deepspeed.json"]
SCORE_KEY = re.compile(r"eval(_partial)?(_at_K|_detail|_by_step)?/")
_STATUS = {"not started": "SCHEDULED", "stopped": "KILLED", "diverged": "FAILED"}  # the others keep their names
_EVALUATION_TAGS = ("weights_sha256", "data_fingerprint", "partial", "limit", "sequences", "precision", "headline")
_MAX_TEXT = 5000
_LOSSES = (scores.VALIDATION, scores.SOURCE)
_SOURCE_KEYS = ("dataset", "revision")


class Dataset(NamedTuple):
    name: str
    digest: str  # MLflow takes 36 characters; the profile has the whole hash
    context: str
    source: str
    profile: dict[str, Any]


class Point(NamedTuple):
    key: str
    step: int
    value: float
    time: int  # milliseconds
    dataset: Dataset | None = None


@dataclass
class Entry:
    kind: Kind
    id: str
    name: str
    folder: Path
    status: str
    started: float
    ended: float | None = None
    launched: float = 0  # when the last attempt began
    model: tuple[str, int] | None = None  # its folder and its step
    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, Any] = field(default_factory=dict)
    scores: list[Point] = field(default_factory=list)
    datasets: list[Dataset] = field(default_factory=list)
    artifacts: dict[str, bytes] = field(default_factory=dict)
    members: dict[Source, tuple[str, str]] = field(default_factory=dict)  # a study's, with their arms and baselines
    trial_losses: dict[Source, float | None] = field(default_factory=dict)  # by which a study judged them

    def curves(self, first_step: int = 0) -> Iterator[Point]:
        """The training metrics, read lazily. Each step's loss comes last, so it marks the step as fully logged."""
        with reading(self.folder):
            for row in RunFolder(self.folder).metrics():
                if (step := row.pop("step")) >= first_step:
                    time, row["loss"] = milliseconds(row.pop("time", self.started)), row.pop("loss")
                    yield from (Point(_key(k), step, float(v), time) for k, v in row.items() if v is not None)


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Whatever a damaged or foreign file raises becomes a UserError."""
    try:
        yield
    except UserError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, OSError) as error:
        raise UserError(f"{folder}: cannot be read ({error!r})") from error


def describe(kind: Kind, folder: Path) -> Entry:
    with reading(folder):
        others = {"evaluation": _describe_evaluation, "study": _describe_study}
        return {"run": _describe_run, "average": _describe_average, **others}[kind](folder)


def _describe_run(folder: Path) -> Entry:
    run = RunFolder(folder)
    info, state, attempts, saved = run.info(), run.state(), run.attempts(), run.checkpoint_steps()
    last = next(iter(deque(run.metrics(), maxlen=1)), {})
    config, data = run.config(), _training_data(run)
    entry = Entry("run", info["id"], folder.name, folder, _STATUS.get(state, state.upper()), info["created"])
    entry.params, entry.datasets = _searchable(info["recipe"], info.get("cost", {}).get("passes")), data
    entry.artifacts = _read_files(folder, RUN_FILES)
    plugins = {Path(plugin["name"]).name: plugin["source"] for plugin in config.get("plugins", [])}
    entry.artifacts |= {f"plugins/{name}": source.encode() for name, source in plugins.items()}
    sources = {key: ", ".join(filter(None, (each.profile["source"][key] for each in data))) for key in _SOURCE_KEYS}
    entry.tags = {
        "looped.state": run.describe_state(),
        "looped.checkpoint": run.checkpoint(saved[-1]) if saved else None,
        "looped.data.fingerprint": info["recipe"].get("data.fingerprint", data[0].profile["fingerprint"]),
        "looped.data.source": sources["dataset"],
        "looped.data.revision": sources["revision"],
        "looped.tokenizer": data[0].profile["tokenizer"]["name"],
        "looped.tokenizer.hash": data[0].profile["tokenizer"]["hash"],
        "looped.plugins": ", ".join(plugins),
        "looped.plugins.changed_after": ", ".join(str(each["until_step"]) for each in info.get("earlier_plugins", [])),
        **{f"looped.parent.{key}": value for key, value in (info["parent"] or {}).items()},
        **{f"looped.teacher.{key}": value for key, value in (info["teacher"] or {}).items()},
    }
    if last:
        loss = "not finite" if last["loss"] is None else f"{last['loss']:.4f}"
        entry.tags["looped.progress"] = f"step {last['step']:,} of {info['steps']:,}, loss {loss}"
    for attempt in attempts:
        _add_attempt(entry, attempt)
    if state != "running" and attempts:
        entry.ended = attempts[-1].ended or last.get("time")
    if run.has_weights():
        entry.model, entry.tags["looped.model"] = (str(run.model), info["steps"]), run.model
    none = "deleted" if state == "finished" else "none yet"
    # The UI hides the commit's tag, and cuts paths short.
    origin = {"Weights": entry.tags.get("looped.model") or entry.tags["looped.checkpoint"] or none}
    origin["Commit"] = entry.tags.get("mlflow.source.git.commit") or "unknown"
    entry.tags[NOTE] = "\n\n".join(f"{name}: {markdown_text(value)}" for name, value in origin.items())
    if is_own_evaluation(run.evaluation, run):
        _add_scores(entry, run.evaluation)
    return entry


def _training_data(run: RunFolder) -> list[Dataset]:
    """A data set for each source. The run keeps the first's manifest, whose length and tokenizer all sources share."""
    manifest = read_json(run.path / "data_manifest.json")
    shared = {key: manifest[key] for key in ("seq_len", "tokenizer")}
    return [
        Dataset(each["name"], each["fingerprint"][:32], "training", each["location"], shared | _profile(each))
        for each in run.sources()
    ]


def _profile(source: dict[str, Any]) -> dict[str, Any]:
    return {key: source[key] for key in ("fingerprint", "source", "sequences")}


def _add_attempt(entry: Entry, attempt: Attempt) -> None:
    """Each attempt keeps its own files, since code and packages may change between them. The last sets the tags."""
    commit, diff = attempt.code["commit"], attempt.code["diff"]
    facts = {key: value for key, value in asdict(attempt).items() if key not in ("code", "packages")}
    files = {
        "attempt.json": json.dumps(facts | {"commit": commit}, indent=2),
        "packages.txt": "".join(f"{name}=={version}\n" for name, version in attempt.packages.items()),
        "uncommitted.diff": diff,
    }
    entry.artifacts |= {f"attempts/{attempt.number}/{name}": text.encode() for name, text in files.items() if text}
    entry.launched = attempt.started
    entry.tags |= {
        "mlflow.source.git.commit": commit,
        "looped.uncommitted_changes": None if diff is None else bool(diff),
        "looped.attempts": attempt.number,
        "looped.reason": attempt.reason,
        "looped.host": attempt.host,
        "looped.slurm_job": attempt.slurm_job,
        "looped.devices": f"{attempt.ranks} x {attempt.device}",
    }


def _searchable(recipe: dict[str, Any], passes: list[list[int]] | None = None) -> dict[str, str]:
    """The experiment's dotted keys, and before them the short ones that tell arms apart."""
    names = {"optimizer": "optim.name", "seed": "train.seed"}
    names |= {name: f"model.{name}" for name in ("family", "layout", "variant")}
    short = {name: recipe[key] for name, key in names.items() if key in recipe}
    # pipeline.model reads layouts too, but cannot be imported without torch.
    if layout := re.fullmatch(r"(\d+)\+(\d+)x(\d+)\+(\d+)", recipe.get("model.layout", "")):
        p, s, loops, c = map(int, layout.groups())
        executed = p + (sum(map(len, (passes or [])[:loops])) or s * loops) + c
        short |= {"p": p, "s": s, "K": loops, "c": c, "physical_depth": p + s + c, "executed_depth": executed}
    if "model.time" in recipe:
        schemes = (f"{part}:{recipe[f'model.{part}']}" for part in ("initial", "history", "time"))
        short["conditioning"] = "+".join(each for each in schemes if not each.endswith(":none")) or "none"
    nested = flatten(
        {key: each for key, each in recipe.items() if isinstance(each, dict) and key != "model.rope_scaling"}
    )
    return {_key(key): as_text(value) for key, value in (short | recipe | nested).items()}


def _model_params(model: Path, lineage: dict[str, Any], layout: str = "") -> dict[str, str]:
    """The settings that trained the model or, where its lineage has none, its own."""
    if "model.layout" in lineage.get("recipe", {}) and "averaged_from" not in lineage:
        return _searchable(lineage["recipe"])
    settings = read_json(model / CONFIG) if (model / CONFIG).is_file() else {"layout": layout}
    own = flatten(
        {"model": {key: settings[key] for key in settings.keys() - {"lineage", "format_version", "vocabulary"}}}
    )
    return _searchable(lineage.get("recipe", {}) | own)


def _parent_tags(lineage: dict[str, Any]) -> dict[str, Any]:
    parents = enumerate(lineage.get("averaged_from", []), 1)
    return {f"looped.parents.{number}.{key}": value for number, each in parents for key, value in each.items()}


def _average_id(lineage: dict[str, Any]) -> str | None:
    """The same weights have the same id, wherever they lie."""
    parents = [each["weights_sha256"] for each in lineage.get("averaged_from", [])]
    return sha256_json(parents)[:32] if parents else None


def _describe_average(folder: Path) -> Entry:
    lineage, created = read_json(folder / CONFIG)["lineage"], read_json(folder / MARKS["average"], 1)["created"]
    entry = Entry("average", str(_average_id(lineage)), folder.name, folder, "FINISHED", created, created)
    entry.params, entry.model = _model_params(folder, lineage), (str(folder), 0)
    rows = [(each["path"], each["step"] or "", each["weights_sha256"][:16]) for each in lineage["averaged_from"]]
    entry.tags = {"looped.model": folder, NOTE: markdown_table(["mean of", "step", "weights"], rows)}
    entry.tags |= _parent_tags(lineage)
    return entry


def trainers_of_average(folder: Path) -> list[RunFolder]:
    """The runs that trained the averaged models, where their folders can still be found."""
    parents = read_json(folder / CONFIG)["lineage"]["averaged_from"]
    return [run for each in parents if (run := _find_run(each["run_id"], Path(each["path"]).parents[:2]))]


def _find_run(run_id: str | None, places: Iterable[Path]) -> RunFolder | None:
    runs = (RunFolder(place.resolve()) for place in places)
    return next((run for run in runs if run.exists() and run.info()["id"] == run_id), None)


def trainer_of(evaluation: Path) -> RunFolder | None:
    """The run that trained the evaluated model, if its folder can still be found."""
    record = read_record(evaluation)
    places = [evaluation.parent, *Path(record["model"]).parents[:2], Path(record["lineage"].get("run_dir", "/"))]
    return _find_run(record["lineage"].get("run_id"), places)


def is_own_evaluation(evaluation: Path, run: RunFolder) -> bool:
    """Whether this is `run`'s eval/, and of its final model. Such scores go on the run itself."""
    result = Result(evaluation, "evaluation")
    return evaluation.resolve() == run.evaluation.resolve() and result.exists() and result.is_of_final_step(run)


def status_of(evaluation: Path) -> Status:
    """In a run's folder, where the report reads it, an evaluation must match that run; elsewhere, its own model."""
    result, run = Result(evaluation, "evaluation"), RunFolder(evaluation.parent)
    if not result.exists() or (run.exists() and result.is_of_final_step(run)):
        return result.status(of=run)
    return result.status(changed_code=result.record["changed_code"])


def _describe_evaluation(folder: Path) -> Entry:
    record, finished = read_record(folder), (folder / RECORD).stat().st_mtime
    lineage = record["lineage"]
    text = [digest for task, digest in record["task_hashes"].items() if task == TEXT]  # not in inputs_sha256
    identity = sha256_json([lineage.get("run_id"), record["weights_sha256"], record["inputs_sha256"], *text])[:32]
    entry = Entry("evaluation", identity, f"{folder.parent.name}/{folder.name}", folder, "FINISHED", finished, finished)
    entry.params = _model_params(Path(record["model"]), lineage, record["layout"])
    entry.model = record["model"], lineage.get("step", 0)
    entry.tags = {
        "looped.model": record["model"],
        "looped.model.run": lineage.get("run_id") or _average_id(lineage),
        **_parent_tags(lineage),
        "looped.tokenizer.hash": record["tokenizer_hash"],
        **{f"looped.model.{key}": lineage.get(key) for key in ("step", "git_commit", "imported_from", "revision")},
    }
    _add_scores(entry, folder)
    return entry


def _add_scores(entry: Entry, folder: Path) -> None:
    record, time = read_record(folder), milliseconds((folder / RECORD).stat().st_mtime)
    # MLflow keeps one data set for each name and digest, so its source must hold for every run that is scored on it.
    validation = tasks = None
    if digest := record["data_fingerprint"]:
        profile = {"fingerprint": digest, "tokenizer_hash": record["tokenizer_hash"]}
        validation = Dataset("validation", digest[:32], "validation", f"sha256:{digest}", profile)
    if record["task_hashes"]:
        digest = sha256_json(profile := {"sha256": record["task_hashes"], "limit": record["limit"]})
        tasks = Dataset("tasks", digest[:32], "tasks", f"sha256:{digest}", profile)
    entry.datasets += filter(None, (validation, tasks))
    entry.tags |= {f"looped.eval.{key}": record[key] for key in _EVALUATION_TAGS}
    entry.tags["looped.eval.missing_tasks"] = ", ".join(record["missing_tasks"])
    entry.tags["looped.eval.changed_code"] = record["changed_code"]
    status = status_of(folder)
    entry.tags["looped.eval.status"] = status.state if status.holds else f"{status.state}: it {status.reason}"
    entry.artifacts |= _read_files(folder, [RECORD], "eval/")
    if not status.holds:
        return
    files = [name for name in record["files"] or [scores.SCORES] if re.fullmatch(r"\w+\.(csv|png)", name)]
    entry.artifacts |= _read_files(folder, files, "eval/")
    for score in [*scores.read_scores(folder), *scores.read_checkpoint_scores(folder)]:
        if math.isfinite(score.value):
            dataset = validation if score.kind in _LOSSES else tasks
            entry.scores += (Point(key, step, score.value, time, dataset) for key, step in _places(score).items())


def _places(score: Score) -> dict[str, int]:
    """A score's MLflow keys and steps. Partial and few-shot scores get their own keys, so no chart mixes them in."""
    section = "eval_partial" if score.partial else "eval"
    task = safe_name(score.task.replace("validation", "validation_loss", 1) if score.kind in _LOSSES else score.task)
    task += f"_{score.shots}shot" if score.shots else ""
    is_detail = not score.headline or score.kind in ("subtask", "difficulty")
    if isinstance(score, CheckpointScore):
        return {} if is_detail else {f"{section}_by_step/{task}_r{score.loops}": score.step}
    if is_detail:
        return {f"{section}_detail/{task}.{safe_name(score.metric)}": score.depth}
    # MLflow's tables show a curve's last point, which is the deepest.
    return {f"{section}{part}/{task}": score.depth for part in (("", "_at_K") if score.regime == "horizon" else ("",))}


def _describe_study(folder: Path) -> Entry:
    study = StudyFolder.open(folder)
    states = {"failed" if member.error else member.run.state() for member in study.everyone}
    status = "FAILED" if states & {"failed", "diverged"} else "FINISHED" if states <= {"finished"} else "SCHEDULED"
    runs = [member.run for member in study.everyone if member.run.exists()]
    started = min((run.info()["created"] for run in runs), default=(folder / MARKS["study"]).stat().st_mtime)
    entry = Entry("study", study_id(folder), study.name, folder, "RUNNING" if "running" in states else status, started)
    if "running" not in states:
        entry.ended = max((each.ended or each.started for run in runs for each in run.attempts()), default=None)
    rows = [(m.title, m.seed, m.baseline or "", m.run.path.name, m.error or m.run.state()) for m in study.everyone]
    entry.tags[NOTE] = markdown_table(["arm", "seed", "baseline", "run", "state"], rows)
    report = sorted(path.relative_to(study.report).as_posix() for path in study.report.rglob("[!.]*"))
    entry.artifacts = _read_files(study.report, report, "report/")
    entry.members = {("run", run.path): ("", "") for run in study.runs}  # these may still be tagged as its arms
    entry.members |= {source: (each.title, each.baseline or "") for source, each in parts_of(study).items()}
    entry.trial_losses = {("run", trial.run.path): trial.loss for trial in study.trials}
    return entry


def parts_of(study: StudyFolder) -> dict[Source, Member]:
    """The study's runs so far, and its own evaluations of the runs whose eval/ another study took."""
    parts: dict[Source, Member] = {}
    for member in (each for each in study.everyone if each.run.exists() and not each.is_other_run):
        parts.setdefault(("run", member.run.path), member)
        if member in study.members and member.evaluation != member.run.evaluation and kind_of(member.evaluation):
            parts.setdefault(("evaluation", member.evaluation), member)
    return parts


def study_id(folder: Path) -> str:
    return sha256_json(str(folder))[:32]


def as_text(value: object) -> str:
    """`value` as a tag or a parameter."""
    return str(value)[:_MAX_TEXT]


def safe_name(text: str) -> str:
    """`text` as one part of an MLflow key."""
    return re.sub(r"[^\w\-. ]", "_", text.replace("/", ".")).strip(". ")[:200] or "_"


@cache
def _key(text: str) -> str:
    return "/".join(map(safe_name, text.split("/")))


def milliseconds(seconds: float) -> int:
    return round(1000 * seconds)


def _read_files(folder: Path, names: list[str], prefix: str = "") -> dict[str, bytes]:
    return {prefix + name: (folder / name).read_bytes() for name in names if (folder / name).is_file()}
