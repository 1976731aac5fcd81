"""The values of `model.variant`."""

from .huginn import Huginn
from .loopformer import LoopFormer
from .variant import Variant

VARIANTS: dict[str, Variant] = {"standard": Variant(), "loopformer": LoopFormer(), "huginn": Huginn()}
