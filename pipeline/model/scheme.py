"""What all conditioning schemes have in common."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from torch import nn

if TYPE_CHECKING:
    from .config import ModelConfig


class Scheme(nn.Module):
    """An adapter around the core. The loop calls it outside autocast, with fp32 states."""

    def __init__(self, config: "ModelConfig") -> None:
        super().__init__()

    def hidden_matrices(self) -> list[nn.Parameter]:
        """The matrices that multiply the state. Muon trains them, and they count as FLOPs."""
        return [parameter for parameter in self.parameters() if parameter.ndim == 2]

    def macs_per_token(self) -> int:
        return sum(matrix.numel() for matrix in self.hidden_matrices())


SchemeT = TypeVar("SchemeT", bound=Scheme)


class Registry(dict[str, type[SchemeT]]):
    """The values that one config key accepts."""

    def add(self, name: str) -> Callable[[type[SchemeT]], type[SchemeT]]:
        def register(scheme: type[SchemeT]) -> type[SchemeT]:
            if name == "none" or name in self:
                raise ValueError(f"the scheme name '{name}' is taken")
            self[name] = scheme
            return scheme

        return register

    def build(self, name: str, config: "ModelConfig") -> SchemeT | None:
        return None if name == "none" else self[name](config)
