"""The work that a study's runs still need, given what is on disk: first its trials, then the seeds of the best."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import data_prep
from data_prep.manifest import MANIFEST
from looped_common.errors import UserError
from looped_common.files import sha256_json
from looped_common.settings import SettingsT, Tree, validate
from pipeline import analyze, evaluate
from pipeline.execute.jobs import TASK_DATA, data_recipe
from pipeline.inference.loading import open_parent
from pipeline.model import ModelError, ModelFolder
from pipeline.runtime.requests import count_scored
from pipeline.runtime.results import Status
from pipeline.runtime.run_folder import RunFolder
from pipeline.runtime.scores import VALIDATION, read_headline_items, read_record
from pipeline.runtime.study_folder import RECORD, Member, StudyFolder, Trial
from pipeline.study.arms import Arm, Study
from pipeline.study.tuning import EXTENSIONS, beyond_the_edge
from pipeline.train.config import RunConfig
from pipeline.train.job import (
    check_gradients,
    check_one_edition,
    check_settings,
    preflight,
    run_dir,
    with_absolute_paths,
)
from pipeline.train.settings import DataSettings

Request = evaluate.EvalRequest | analyze.AnalysisRequest
_TUNING = "eval-tuning"
_VALIDATION_DATA = "validation-data"  # a folder beside the runs
_REPORTED_SHARE = 0.75  # of each source's validation sequences in a tuned study; the rest choose among its trials
_NO_EXIT = {"exit_kl": None, "exit_min_loops": None}
_HELD_OUT_KEYS = ("data", "mix")


@dataclass(eq=False)
class RunWork:
    """One run: its training, and what follows."""

    member: Member
    config: RunConfig  # with absolute paths
    requests: list[Request]

    @property
    def run(self) -> RunFolder:
        return self.member.run

    def pending(self) -> list[Request]:
        """The requests whose results are missing or out of date."""
        return [request for request in self.requests if not self.is_answered(request)]

    def is_answered(self, request: Request) -> bool:
        return self.run.is_finished() and request.status().holds

    def mark_results(self, status: Status | None = None) -> None:
        """Leave each result's status beside it, where the report and MLflow find it."""
        for request in self.requests:
            request.result.mark(status or request.status())


class PendingWork:
    def __init__(self, study: Study) -> None:
        self.study = study
        is_new = not (study.folder / RECORD).is_file()
        self.earlier = StudyFolder(study.folder, study.name, []) if is_new else StudyFolder.open(study.folder)
        by_default = EXTENSIONS if self.earlier.extends_tuning else 0
        self.extensions = by_default if study.settings.extend_tuning is None else study.settings.extend_tuning
        self.trials: list[RunWork] = []
        self.members: list[RunWork] = []
        self._measured_with = {
            "eval": sha256_json([study.settings.evaluate, study.is_tuned])[:8],
            "analysis": sha256_json(study.settings.analyze)[:8],
        }

    def record(self) -> StudyFolder:
        members = [run_work.member for run_work in self.members]
        trials = [run_work.member for run_work in self.trials if isinstance(run_work.member, Trial)]
        study = self.study
        kept = {member.run.path.resolve() for member in (*members, *trials)}
        before = dict.fromkeys([*self.earlier.dropped, *(member.run for member in self.earlier.everyone)])
        dropped = [run for run in before if run.path not in kept]
        models = (path for arm in study.arms for path in (arm.config.train.parent, arm.config.train.teacher))
        parents = sorted({Path(path).expanduser() for path in (*models, study.settings.parent) if path})
        record = StudyFolder(study.folder, study.name, members, trials, study.questions, self._measured_with, dropped)
        extends = self.earlier.extends_tuning or self.extensions > 0
        return replace(record, parents=parents, has_parent=study.settings.parent is not None, extends_tuning=extends)

    def parent_request(self) -> evaluate.EvalRequest | None:
        """The evaluation of the study's `parent`, if it is needed: at its own loop count, and as the first arm's."""
        if self.study.settings.parent is None:
            return None
        config, folder = with_absolute_paths(self.study.arms[0].config), open_study_parent(self.study)
        like = requests_of(self.study, config)[0]
        assert isinstance(like, evaluate.EvalRequest)
        own = {"model": folder.path.absolute(), "out": self.earlier.parent_evaluation}
        changes: Tree = own | {"loops": (folder.config.shape.loops,), "checkpoints": False, "exit_thresholds": ()}
        changes |= {"kv_budget": None, **_NO_EXIT}
        changes["mask_documents"] = config.data.mask_documents if like.mask_documents is None else like.mask_documents
        request = like.model_copy(update=changes)
        request.result.mark(status := request.status())
        return None if status.holds else request

    def list_trials(self) -> None:
        """Call this once the data is made, if it can be, since a run is found by its data's fingerprint."""
        check_data(self.study)
        self.trials = [_trial(self.study, *each) for each in self.study.trials()]
        while self.extend_trials():  # as far as earlier launches went
            pass

    def extend_trials(self) -> list[RunWork]:
        """Add a value beyond each edge at which an arm's best lies, once all its trials are judged. Returns those."""
        added: list[RunWork] = []
        for arm in (arm for arm in self.study.arms if arm.tune and self.extensions):
            trials = [run_work for run_work in self.trials if run_work.member.arm == arm.name]
            tried: Any = [(each.member.settings, self._loss(each)) for each in trials]  # type: ignore[attr-defined]
            if all(loss is not None for _, loss in tried):
                beyond = (
                    self._valid(arm, points, trials) for points in beyond_the_edge(arm.tune, tried, self.extensions)
                )
                at = self.trials.index(trials[-1]) + 1
                self.trials[at:at] = new = next(filter(None, beyond), [])
                added += new
        return added

    def _valid(self, arm: Arm, points: list[Tree], trials: list[RunWork]) -> list[RunWork]:
        """The trials at these points. None if the key or the data do not allow the value, or it changes nothing."""
        try:
            new = [_trial(self.study, arm, point, self.study.trial(arm, point)) for point in points]
            for each in (each for each in new if not each.run.has_progress()):
                preflight(each.config, 1)
        except (UserError, ModelError):
            return []
        return [each for each in new if each.run not in [trial.run for trial in trials]]

    def list_members(self) -> None:
        """Make a member of each seed of each arm, but for arms that are still to be tuned."""
        chosen, held = self._choose(), self._held_folders()
        self.members = []
        for arm, given in self.study.runs(chosen):
            config = with_absolute_paths(given)
            if self.study.is_tuned and not (arm.name in chosen if arm.tune else _has_data(self.study, config)):
                continue
            if self.study.is_tuned:
                _check_enough_sequences(_tuning_request(self.study, config))
            run_work = RunWork(_member(Member, arm, config), config, requests_of(self.study, config))
            self._place(run_work, held.get(run_work.run.path.resolve(), []))
            self.members.append(run_work)

    def _choose(self) -> dict[str, Tree]:
        """Each arm's best settings, once every trial of it has a loss or has diverged."""
        by_arm: dict[str, list[RunWork]] = {}
        listed = {arm.name: arm.tune for arm in self.study.arms}
        for run_work in self.trials:
            trial: Any = run_work.member
            # The user did not ask for a trial beyond the edge, so its failure must not cost the arm.
            if trial.settings in listed[trial.arm] or not trial.error or run_work.run.state() == "diverged":
                by_arm.setdefault(trial.arm, []).append(run_work)
        chosen = {}
        for arm, trials in by_arm.items():
            losses = [self._loss(run_work) for run_work in trials]
            finite: dict[float, Tree] = {}
            for run_work, loss in zip(trials, losses, strict=True):
                assert isinstance(run_work.member, Trial)
                if loss is not None and math.isfinite(loss):
                    finite.setdefault(loss, run_work.member.settings)
                    run_work.member = replace(run_work.member, loss=loss)
                elif loss is not None:  # a sweep is meant to go too far, so this is no error if another trial works
                    error = "every trial of this arm diverged" if set(losses) == {math.inf} else None
                    run_work.member = replace(run_work.member, error=error)
            if finite and None not in losses:
                chosen[arm] = finite[min(finite)]
        return chosen

    def _loss(self, trial: RunWork) -> float | None:
        """A trial's loss on the sequences that the report leaves out. Infinite if it diverged; None if not known."""
        if trial.member.is_other_run:
            return None
        if trial.run.state() == "diverged":
            return math.inf
        if trial.member.error or trial.pending():
            return None
        items, sources = read_headline_items(trial.member.evaluation), read_record(trial.member.evaluation)["sources"]
        shares = {f"{VALIDATION}/{name}": source["share"] for name, source in sources.items()} or {VALIDATION: 1}
        kept = {task: items[task][count_scored(len(items[task]), None, _REPORTED_SHARE) :] for task in shares}
        loss = sum(share * float(kept[task].mean()) for task, share in shares.items())
        return loss if math.isfinite(loss) else math.inf

    def _held_folders(self) -> dict[Path, list[tuple[StudyFolder, Member]]]:
        """By run, the studies that have it as a member, including this study as it was last launched."""
        held: dict[Path, list[tuple[StudyFolder, Member]]] = {}
        others = (study for study in _studies_in(self.study.folder.parent) if study.path != self.study.folder)
        for study in (self.earlier, *others):
            for member in study.members:
                held.setdefault(member.run.path, []).append((study, member))
        return held

    def _place(self, run_work: RunWork, holders: list[tuple[StudyFolder, Member]]) -> None:
        """Give each request a folder in which it overwrites no other study's results.

        Reuse a folder whose results are up to date. Otherwise take the usual folder if it is this study's, or else one
        that is named after this study's settings.
        """
        for at, request in enumerate(run_work.requests):
            usual = request.out.name
            field = "evaluation_name" if isinstance(request, evaluate.EvalRequest) else "analysis_name"
            key, ours, is_taken = self._measured_with[usual], None, False
            for study, member in holders:
                if study.path == self.study.folder:
                    ours = getattr(member, field)
                elif getattr(member, field) == usual and study.measured_with.get(usual) != key:
                    is_taken = True
            is_free = not is_taken and (ours == usual or _is_vacant(request, run_work.run))
            names = dict.fromkeys(filter(None, (ours, usual, f"{usual}-{key}")))
            moved = {name: request.model_copy(update={"out": run_work.run.path / name}) for name in names}
            answered = (name for name in names if run_work.is_answered(moved[name]))
            name = next(answered, usual if is_free else f"{usual}-{key}")
            change: Tree = {field: name}
            run_work.requests[at], run_work.member = moved[name], replace(run_work.member, **change)


def open_study_parent(study: Study) -> ModelFolder:
    try:
        return open_parent(str(study.settings.parent))
    except (UserError, ModelError) as error:
        raise UserError(f"{study.source}: parent: {error}") from error


def _is_vacant(request: Request, run: RunFolder) -> bool:
    """Whether the request's folder holds no result, or only one that is known to be wrong."""
    with suppress(UserError, KeyError):
        return not request.result.status(of=run).holds
    return False


def _studies_in(folder: Path) -> Iterator[StudyFolder]:
    for record in folder.glob(f"*/{RECORD}"):
        with suppress(UserError):  # another study's damaged record is no reason to stop this one
            yield StudyFolder.open(record.parent)


def _member(kind: type[Member], arm: Arm, config: RunConfig, **more: Any) -> Member:
    return kind(arm.name, arm.baseline, config.train.seed, RunFolder(Path(str(config.run.dir))), **more)


def _trial(study: Study, arm: Arm, point: Tree, given: RunConfig) -> RunWork:
    request = _tuning_request(study, config := with_absolute_paths(given))
    return RunWork(_member(Trial, arm, config, evaluation_name=request.out.name, settings=point), config, [request])


def _tuning_request(study: Study, config: RunConfig) -> evaluate.EvalRequest:
    """A trial is scored at K on every validation sequence, so that studies with the same data ask the same of it."""
    run, settings = RunFolder(Path(str(config.run.dir))), study.settings.evaluate or {}
    given = {key: settings[key] for key in _HELD_OUT_KEYS if settings.get(key)}
    if data := given.get("data"):
        given["data"] = str(Path(data).expanduser().absolute())
    heldout = given or _own_data(config)
    if settings.get("mask_documents") is not None:
        heldout = heldout | {"mask_documents": settings["mask_documents"]}
    label = heldout["data"] if list(heldout) == ["data"] else heldout
    name = _TUNING if heldout == _own_data(config) else f"{_TUNING}-{sha256_json(label)[:8]}"
    ours = {"model": run.model, "out": run.path / name, "loops": config.model.shape.loops}
    return validate(evaluate.EvalRequest, ours | heldout | _trust_setting(config), "tune")


def _check_enough_sequences(request: evaluate.EvalRequest) -> None:
    sizes = {data: data_prep.read_manifest(data).sequences("val") for data in request.sources}
    if too_small := [data for data, size in sizes.items() if size == 1 or not any(sizes.values())]:
        raise UserError(f"tune: {too_small[0]} has too few validation sequences; raise val_fraction")


def _trust_setting(config: RunConfig) -> Tree:
    """A user who names a plugin trusts it in their own runs."""
    return {"trust_code": bool(config.plugins)}


def _own_data(config: RunConfig) -> Tree:
    """The data that the run trains on, as a request names it."""
    mix = {str(_on_shared_disk(place, Path(config.run.root))): weight for place, weight in config.data.weights.items()}
    return {"mix": mix} if len(mix) > 1 else {"data": next(iter(mix), "")}


@cache
def _on_shared_disk(location: str, root: Path) -> Path:
    """The data's folder on the shared disk, which `fetch_validation_data` fills. Training's copy is node-local."""
    return data_prep.local_folder(location, root / _VALIDATION_DATA, shards=False)


def fetch_validation_data(study: Study) -> None:
    _on_shared_disk.cache_clear()
    for location in dict.fromkeys(location for arm in study.arms for location in arm.config.data.weights):
        data_prep.local_folder(location, study.root / _VALIDATION_DATA, shards="val")


def _has_data(study: Study, config: RunConfig) -> bool:
    return all((data / MANIFEST).is_file() for data in _tuning_request(study, config).sources)


def requests_of(study: Study, config: RunConfig) -> list[Request]:
    """The evaluation and the analysis that follow a member's training, aimed at the usual folders."""
    run, is_looped = RunFolder(Path(str(config.run.dir))), config.model.shape.loops > 1

    def ours(settings: Tree, out: Path) -> Tree:
        data = {} if settings.keys() & _HELD_OUT_KEYS else _own_data(config)
        return {"model": run.model, "out": out} | data | _trust_setting(config)

    requests: list[Request] = []
    if (settings := study.settings.evaluate) is not False:
        chosen = {"task_data": Path(config.run.root) / TASK_DATA} | settings
        if chosen.get("tasks") and not chosen["task_data"]:  # only a copy of the rows shows when they change
            chosen["task_data"] = Path(config.run.root) / TASK_DATA
        if chosen.get("tasks") in ("none", []):
            chosen |= {"tasks": None, "task_data": None}
        chosen |= {} if is_looped else {"loops": 1, "kv_budget": None, **_NO_EXIT}
        if chosen.get("exit_kl") is not None and config.skeleton().is_time_conditioned:
            chosen |= _NO_EXIT  # all arms get the same options, and this one cannot exit early
        chosen |= {"share": _REPORTED_SHARE} if study.is_tuned else {}
        requests.append(_request(evaluate.EvalRequest, "evaluate", chosen, ours(settings, run.evaluation), study))
    if (settings := study.settings.analyze) is not False and is_looped:
        requests.append(_request(analyze.AnalysisRequest, "analyze", settings, ours(settings, run.analysis), study))
    return requests


def _request(kind: type[SettingsT], section: str, settings: Tree, ours: Tree, study: Study) -> SettingsT:
    if taken := sorted({"model", "out"} & set(settings)):
        raise UserError(f"{study.source}: {section}.{taken[0]} follows from each run; leave it out")
    return validate(kind, ours | settings, f"{study.source}, {section}")


def data_recipes(study: Study) -> list[data_prep.Recipe]:
    recipes: dict[Path, data_prep.Recipe] = {}
    for recipe in filter(None, (data_recipe(with_absolute_paths(arm.config)) for arm in study.arms)):
        if recipes.setdefault(recipe.out, recipe) != recipe:
            raise UserError(
                f"{recipe.out}: two arms give it different data.recipe settings; give one another data.path"
            )
    return list(recipes.values())


def check_study(study: Study) -> None:
    """Refuse now the settings that a later stage would, so that a mistake shows before any stage starts."""
    for arm in study.arms:
        requests_of(study, arm.config.model_copy(update={"data": DataSettings()}))  # nothing is fetched for a check
    data_recipes(study)


def check_data(study: Study) -> None:
    """Call this once the data is made, if it can be."""
    scored = study.settings.evaluate or {}
    places = [place for arm in study.arms for place in arm.config.data.weights]
    places += [*filter(None, [scored.get("data")]), *(scored["mix"] if isinstance(scored.get("mix"), dict) else ())]
    folders = dict.fromkeys(_on_shared_disk(str(place), study.root) for place in places)
    check_one_edition(folder for folder in folders if (folder / MANIFEST).is_file())


def check_training(study: Study, ranks: int) -> None:
    """Refuse now the settings that training would, for each arm's first seed and its trials."""
    first_seeds = [*study.runs()][: len(study.arms)]
    for arm, config in [*first_seeds, *((arm, config) for arm, _, config in study.trials())]:
        check_settings(config, ranks)
        try:
            check_gradients(config, RunFolder(run_dir(config)))
        except UserError as error:
            raise UserError(f"{arm.name}: {error}") from error
