"""An experiment's identity, which names a run and is checked on resuming, on forking and among a study's arms."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from looped_common.files import sha256_json

LENGTHS = ("train.tokens", "train.steps", "train.flops")
PARENTS = ("train.init_from", "train.fork_from")
TEACHER = "train.teacher"
_SOURCES = ("data.path", "data.mix")
_CONTEXT = "model.max_position_embeddings"  # None until the data or the parent decides it
_TIME_NAMES = {"loop_gate": "lg", "branch_gate": "bg"}


@dataclass(frozen=True)
class Experiment:
    """All that decides a run's weights.

    `settings` has the keys that count, as a config writes them, with each data folder by its base name. The other
    fields are what those settings resolved to. Where both sides have a resolved value, it is compared instead.
    """

    settings: dict[str, Any]
    data: dict[str, float] | None = None  # each source's weight, by its fingerprint
    parent: str | None = None  # the hash of the parent's weights
    teacher: str | None = None  # the hash of the teacher's weights and config
    steps: int | None = None
    code: dict[str, str] = field(default_factory=dict)  # what each of Looped's parts computes on fixed inputs
    defaults: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @property
    def name(self) -> str:
        """Such as `qwen-4x7-h-channel2-lg`."""
        model = {key.removeprefix("model."): value for key, value in self.settings.items()}
        objective, optimizer = self.settings["train.objective"], self.settings["optim.name"]
        parts = [
            model["family"],
            re.sub(r"^0\+(.*)\+0$", r"\1", model["layout"]),
            model["variant"] != "standard" and model["variant"],
            model["initial"] != "none" and f"i-{model['initial']}",
            model["state_noise"] > 0 and f"noise{model['state_noise']:g}",
            model["history"] != "none" and f"h-{model['history']}{model['history_window']}",
            model["time"] != "none" and _TIME_NAMES.get(model["time"], model["time"]),
            model["loop_norm"] and "loopnorm",
            model["residual_scale"] != 1 and "scaled",
            *(key.removeprefix("model.") for key in self.settings if self.defaults and key not in self.defaults),
            objective != "final" and objective,
            optimizer != "muon" and optimizer,
        ]
        return "-".join(filter(None, parts))

    @property
    def folder_name(self) -> str:
        """The name, any unusual seed, and a hash. The hash leaves out defaults, so a new key moves no run."""
        changes = {key: value for key, value in self.settings.items() if value != self.defaults.get(key)}
        for key in changes.keys() & self._models:
            changes[key] = self._models[key] or os.path.normpath(changes[key])
        changes.pop(_CONTEXT, None)
        digest = sha256_json([self.settings["model.family"], changes.pop("data.path", ""), changes])[:8]
        seed = f"-seed{changes['train.seed']}" if "train.seed" in changes else ""
        return f"{self.name}{seed}-{digest}"

    @property
    def _models(self) -> dict[str, str | None]:
        """The keys that name a model folder, and the hash of what each holds. Such a folder may move."""
        return dict.fromkeys(PARENTS, self.parent) | {TEACHER: self.teacher}

    @property
    def data_fingerprint(self) -> str:
        """One hash for all the sources, in the order in which they are blended."""
        fingerprints = list(self.data or ())
        return sha256_json(fingerprints) if self.settings["data.mix"] else fingerprints[0]

    def differences(self, other: "Experiment") -> dict[str, str]:
        """How `other` differs, by key, such as `{"optim.lr": "0.003 -> 0.001"}`. Empty for the same experiment."""
        pairs = {key: (self.settings.get(key), other.settings.get(key)) for key in self.settings | other.settings}
        settled = [_CONTEXT] if None in pairs.get(_CONTEXT, ()) else []
        if self.steps and self.steps == other.steps:
            settled += LENGTHS
        if self.data and other.data:
            settled += _SOURCES
            pairs["data.fingerprint"] = _blend(self.data), _blend(other.data)
        for key in (key for key in self._models if all(pairs.get(key, [None]))):
            ours, theirs = (Path(str(path)).expanduser().resolve() for path in pairs[key])
            if not (self._models[key] and other._models[key]):
                pairs[key] = ours, theirs
            elif self._models[key] == other._models[key]:
                settled.append(key)
            else:
                pairs[key] = ours, f"{theirs}, which now holds other weights"
        found = {key: f"{old} -> {new}" for key, (old, new) in pairs.items() if old != new and key not in settled}
        if edited := [part for part, digest in self.code.items() if other.code.get(part, digest) != digest]:
            found["code"] = f"Looped's code for {', '.join(edited)} computes something else"
        return found

    def stored(self) -> dict[str, Any]:
        """The experiment as run.json and a model's lineage hold it, under the key `recipe`."""
        settings = {key: value for key, value in self.settings.items() if key not in (*LENGTHS, "data.path")}
        return settings | {"train.steps": self.steps, "data.fingerprint": self.data_fingerprint}

    @classmethod
    def from_stored(cls, recipe: Mapping[str, Any], **more: Any) -> "Experiment":
        settings = {key: value for key, value in recipe.items() if key != "data.fingerprint"}
        return cls(settings | more.pop("settings", {}), steps=recipe.get("train.steps"), **more)


def _blend(data: Mapping[str, float]) -> str:
    """A text that is equal for the same sources in the same proportions."""
    total = sum(data.values())
    shares = [f"{data[each] / total:.9g} of " if len(data) > 1 else "" for each in sorted(data)]
    return " + ".join(share + fingerprint[:16] for share, fingerprint in zip(shares, sorted(data), strict=True))
