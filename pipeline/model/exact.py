"""Matrix products that no local setting can round, for checks that compare two results."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_PRODUCTS = {
    "linear",
    "matmul",
    "__matmul__",
    "mm",
    "bmm",
    "addmm",
    "baddbmm",
    "einsum",
    "scaled_dot_product_attention",
}


class ExactProducts(TorchFunctionMode):
    """Computes fp32 products in fp64, in this thread only.

    Container images turn fp32 products into TF32, and some CPUs can be told to use bf16. Neither touches fp64.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__name__", None) not in _PRODUCTS or "out" in kwargs or not any(map(_is_fp32, args)):
            return function(*args, **kwargs)
        return function(*map(_widen, args), **{key: _widen(value) for key, value in kwargs.items()}).float()


def cpu_rounds_products() -> bool:
    """Whether this CPU rounds fp32 products. Many settings can cause that, and fp64 is too slow to use always."""
    matrix = torch.arange(128 * 128, dtype=torch.float32, device="cpu").sin().view(128, 128)
    exact = F.linear(matrix.double(), matrix.double())
    return bool((F.linear(matrix, matrix) - exact).abs().max() > 3e-6 * exact.abs().max())


def _is_fp32(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float32


def _widen(value: Any) -> Any:
    return value.double() if _is_fp32(value) else value
