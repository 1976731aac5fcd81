"""The choices that set one kind of looped model apart from another. The defaults are the paper's."""

from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from .block import Block
from .errors import ModelError
from .initial import INITIAL, InitialScheme
from .noise import Noise
from .timing import TIME, TimeScheme

if TYPE_CHECKING:
    from .config import ModelConfig
    from .looped_lm import LoopedLM


class Variant:
    block: ClassVar[type[Block]] = Block
    defaults: ClassVar[dict[str, Any]] = {}  # laid over the family's
    norm_before_coda = False

    def check(self, config: "ModelConfig") -> None:
        """Refuse the settings that this variant cannot honour."""

    def initial(self, config: "ModelConfig") -> InitialScheme | None:
        return INITIAL.build(config.initial, config)

    def time(self, config: "ModelConfig") -> TimeScheme | None:
        return TIME.build(config.time, config)

    def initialise(self, model: "LoopedLM") -> None:
        """Replace the usual starting weights."""

    def scale_embedding(self, embedded: Tensor) -> Tensor:
        return embedded

    def first_state(self, config: "ModelConfig", anchor: Tensor, noise: Noise, training: bool) -> Tensor:
        if config.state_noise and (training or config.noise_at_inference):
            return anchor + config.state_noise * noise.normal()
        return anchor


def refuse_conditioning(config: "ModelConfig") -> None:
    plain = {"initial": "none", "history": "none", "time": "none", "state_noise": 0, "noise_in_injection": False}
    for key, value in plain.items():
        if getattr(config, key) != value:
            raise ModelError(f"model.{key}: cannot be combined with model.variant {config.variant}; remove one of them")
