"""How to generate."""

from typing import Self

from pydantic import Field, model_validator

from looped_common.settings import Settings
from pipeline.model import MAX_LOOPS


class GenerationSettings(Settings):
    """docs/generation.md describes each key."""

    loops: int | None = Field(default=None, ge=1, le=MAX_LOOPS)
    max_new_tokens: int = Field(default=64, ge=1)
    ignore_eos: bool = False

    temperature: float = Field(default=0, ge=0)
    top_k: int | None = Field(default=None, ge=1)
    top_p: float = Field(default=1, gt=0, le=1)
    seed: int | None = Field(default=None, ge=0)

    exit_threshold: float | None = Field(default=None, ge=0)
    exit_min_loops: int = Field(default=2, ge=2)

    draft_loops: int | None = Field(default=None, ge=1)
    draft_tokens: int = Field(default=4, ge=1)

    @model_validator(mode="after")
    def _no_setting_is_idle(self) -> Self:
        if self.temperature == 0 and (self.top_k is not None or self.top_p < 1):
            raise ValueError("top-k and top-p apply to sampling; also set a temperature above 0, such as 1")
        defaults = {key: field.default for key, field in GenerationSettings.model_fields.items()}
        if self.exit_threshold is None and self.exit_min_loops != defaults["exit_min_loops"]:
            raise ValueError("the fewest loops apply to early exit; also set an exit threshold, such as 0.001")
        if self.draft_loops is None and self.draft_tokens != defaults["draft_tokens"]:
            raise ValueError("draft tokens apply to speculative decoding; also set the draft's loops")
        if self.exit_threshold is not None and self.draft_loops is not None:
            raise ValueError("early exit is an approximation and speculative decoding is exact; choose one of them")
        return self
