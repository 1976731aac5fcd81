"""What a study asks of each of its runs, given what is on disk: first its trials, then the seeds of the best."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import data_prep
from looped_common.errors import UserError
from looped_common.files import sha256_json
from looped_common.settings import SettingsT, Tree, validate
from pipeline import analyze, evaluate
from pipeline.execute.jobs import TASK_DATA, data_recipe
from pipeline.runs.run_folder import RunFolder
from pipeline.runs.scores import read_headline_items
from pipeline.runs.study_folder import RECORD, Member, StudyFolder, Trial
from pipeline.study.arms import Arm, Study
from pipeline.train.config import RunConfig
from pipeline.train.job import with_absolute_paths
from pipeline.train.settings import DataSettings

Request = evaluate.EvalRequest | analyze.AnalysisRequest
_TUNING = "eval-tuning"
_VALIDATION_DATA = "validation-data"  # among the runs
_KEPT_FOR_TUNING = 0.25  # of the validation sequences


@dataclass
class Stages:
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
        if not self.run.is_finished():
            return False
        if isinstance(request, evaluate.EvalRequest):
            return evaluate.is_up_to_date(request)
        return analyze.is_up_to_date(request)


class Agenda:
    def __init__(self, study: Study) -> None:
        self.study = study
        self.trials = [_trial(study, *each) for each in study.trials()]
        is_new = not (study.folder / RECORD).is_file()
        self.earlier = StudyFolder(study.folder, study.name, []) if is_new else StudyFolder.open(study.folder)
        self.members: list[Stages] = []
        self._measured_with = {
            "eval": sha256_json([study.settings.evaluate, study.is_tuned])[:8],
            "analysis": sha256_json(study.settings.analyze)[:8],
        }

    def record(self) -> StudyFolder:
        members = [stages.member for stages in self.members]
        trials = [stages.member for stages in self.trials if isinstance(stages.member, Trial)]
        study = self.study
        kept = {member.run.path.resolve() for member in (*members, *trials)}
        before = dict.fromkeys([*self.earlier.dropped, *(member.run for member in self.earlier.everyone)])
        dropped = [run for run in before if run.path not in kept]
        parents = sorted({Path(path).expanduser() for arm in study.arms if (path := arm.config.train.parent)})
        return StudyFolder(
            study.folder, study.name, members, trials, study.questions, self._measured_with, dropped, parents
        )

    def enrol(self) -> None:
        """Make a member of each seed of each arm, but for arms that are still to be tuned."""
        chosen, held = self._choose(), self._held_folders()
        self.members = []
        for arm, given in self.study.runs(chosen):
            config = with_absolute_paths(given)
            if self.study.is_tuned and not (arm.name in chosen if arm.tune else _has_data(self.study, config)):
                continue
            requests = requests_of(self.study, config, self._scored(config) if self.study.is_tuned else None)
            stages = Stages(_member(Member, arm, config), config, requests)
            self._place(stages, held.get(stages.run.path.resolve(), []))
            self.members.append(stages)

    def _choose(self) -> dict[str, Tree]:
        """Each arm's best settings, once every trial of it has a loss or has diverged."""
        by_arm: dict[str, list[Stages]] = {}
        for stages in self.trials:
            by_arm.setdefault(stages.member.arm, []).append(stages)
        chosen = {}
        for arm, trials in by_arm.items():
            losses = [self._loss(stages) for stages in trials]
            finite: dict[float, Tree] = {}
            for stages, loss in zip(trials, losses, strict=True):
                assert isinstance(stages.member, Trial)
                if loss is not None and math.isfinite(loss):
                    finite.setdefault(loss, stages.member.settings)
                    stages.member = replace(stages.member, loss=loss)
                elif loss is not None:  # a sweep is meant to go too far, so this is no failure if another works
                    error = "every trial of this arm diverged" if set(losses) == {math.inf} else None
                    stages.member = replace(stages.member, error=error)
            if finite and None not in losses:
                chosen[arm] = finite[min(finite)]
        return chosen

    def _loss(self, trial: Stages) -> float | None:
        """On the sequences that the report leaves alone. Infinite if it diverged, and None if it is not known yet."""
        if trial.member.is_other_run:
            return None
        if trial.run.state() == "diverged":
            return math.inf
        if trial.member.error or trial.pending():
            return None
        loss = float(
            read_headline_items(trial.member.evaluation)["validation"][self._first_kept(trial.config) :].mean()
        )
        return loss if math.isfinite(loss) else math.inf

    def _scored(self, config: RunConfig) -> int:
        """How many validation sequences the report of a tuned study scores."""
        asked, most = self.study.settings.evaluate or {}, self._first_kept(config)
        return min(int(asked.get("sequences") or asked.get("limit") or most), most)

    def _first_kept(self, config: RunConfig) -> int:
        """The validation sequences from this one on choose among the trials."""
        data = _scored_data(self.study, config)
        if (total := data_prep.read_manifest(data).sequences("val")) < 2:
            raise UserError(f"tune: {data} has too few validation sequences; raise val_fraction")
        return int(total * (1 - _KEPT_FOR_TUNING))

    def _held_folders(self) -> dict[Path, list[tuple[StudyFolder, Member]]]:
        """By run, the studies that have it as a member, this one as it was last launched among them."""
        held: dict[Path, list[tuple[StudyFolder, Member]]] = {}
        for study in _studies_in(self.study.folder.parent):
            for member in study.members:
                held.setdefault(member.run.path, []).append((study, member))
        return held

    def _place(self, stages: Stages, holders: list[tuple[StudyFolder, Member]]) -> None:
        """Give each request a folder in which it overwrites no other study's results.

        That is any which already answers it. Else it is the usual one if that is ours, and else one named after our
        settings.
        """
        for at, request in enumerate(stages.requests):
            usual = request.out.name
            field = "evaluation_name" if isinstance(request, evaluate.EvalRequest) else "analysis_name"
            key, ours, is_taken = self._measured_with[usual], None, False
            for study, member in holders:
                if study.path == self.study.folder:
                    ours = getattr(member, field)
                elif getattr(member, field) == usual and study.measured_with.get(usual) != key:
                    is_taken = True
            is_free = not is_taken and (ours == usual or not any(request.out.glob("*.json")))
            names = dict.fromkeys(filter(None, (ours, usual, f"{usual}-{key}")))
            moved = {name: request.model_copy(update={"out": stages.run.path / name}) for name in names}
            answered = (name for name in names if stages.is_answered(moved[name]))
            name = next(answered, usual if is_free else f"{usual}-{key}")
            change: Tree = {field: name}
            stages.requests[at], stages.member = moved[name], replace(stages.member, **change)


def _studies_in(folder: Path) -> Iterator[StudyFolder]:
    for record in folder.glob(f"*/{RECORD}"):
        with suppress(UserError):  # another study's damaged record is no reason to stop this one
            yield StudyFolder.open(record.parent)


def _member(kind: type[Member], arm: Arm, config: RunConfig, **more: Any) -> Member:
    return kind(arm.name, arm.baseline, config.train.seed, RunFolder(Path(str(config.run.dir))), **more)


def _trial(study: Study, arm: Arm, point: Tree, given: RunConfig) -> Stages:
    """It is scored at K on every validation sequence, so that studies with the same data ask the same of it."""
    config = with_absolute_paths(given)
    data = _scored_data(study, config).absolute()
    name = _TUNING if data == _validation_data(config) else f"{_TUNING}-{sha256_json(str(data))[:8]}"
    trial = _member(Trial, arm, config, evaluation_name=name, settings=point)
    settings = {"model": trial.run.model, "out": trial.evaluation, "data": data}
    request = validate(evaluate.EvalRequest, settings | _consent(config) | {"loops": config.model.shape.loops}, "tune")
    return Stages(trial, config, [request])


def _consent(config: RunConfig) -> Tree:
    """To name a plugin is to trust it in one's own runs."""
    return {"trust_code": bool(config.plugins)}


def _validation_data(config: RunConfig) -> Path:
    """That of a mixture's heaviest source."""
    return _on_shared_disk(config.data.main or "", Path(config.run.root))


@cache
def _on_shared_disk(location: str, root: Path) -> Path:
    """Training copies a URL to its own nodes, which evaluation's may not be. `fetch_validation_data` fills this."""
    return data_prep.local_folder(location, root / _VALIDATION_DATA, shards=False)


def fetch_validation_data(study: Study) -> None:
    for location in dict.fromkeys(str(arm.config.data.main) for arm in study.arms):
        data_prep.local_folder(location, study.root / _VALIDATION_DATA, shards="val")


def _scored_data(study: Study, config: RunConfig) -> Path:
    given = (study.settings.evaluate or {}).get("data")
    return Path(given).expanduser() if given else _validation_data(config)


def _has_data(study: Study, config: RunConfig) -> bool:
    return (_scored_data(study, config) / "manifest.json").is_file()


def requests_of(study: Study, config: RunConfig, sequences: int | None = None) -> list[Request]:
    """The evaluation and the analysis that follow a member's training, aimed at the usual folders."""
    run, is_looped = RunFolder(Path(str(config.run.dir))), config.model.shape.loops > 1
    ours = {"model": run.model, "data": _validation_data(config)} | _consent(config)
    requests: list[Request] = []
    if (settings := study.settings.evaluate) is not False:
        chosen = {"task_data": Path(config.run.root) / TASK_DATA} | settings
        if chosen.get("tasks") in ("none", []):
            chosen |= {"tasks": None, "task_data": None}
        chosen |= {} if is_looped else {"loops": 1}
        chosen |= {"sequences": sequences} if sequences else {}
        requests.append(_request(evaluate.EvalRequest, "evaluate", chosen, ours | {"out": run.evaluation}, study))
    if (settings := study.settings.analyze) is not False and is_looped:
        requests.append(_request(analyze.AnalysisRequest, "analyze", settings, ours | {"out": run.analysis}, study))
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
    """Refuse the settings that a later stage would, so that a mistake in the last shows before the first starts."""
    for arm in study.arms:
        requests_of(study, arm.config.model_copy(update={"data": DataSettings()}))  # nothing is fetched for a check
    data_recipes(study)
