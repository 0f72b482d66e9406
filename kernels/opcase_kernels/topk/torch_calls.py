"""PyTorch's topk."""

from typing import Any

from torch import Tensor

from opcase_kernels.common import Record


def _topk(
    record: Record,
    x: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    **_: Any,
) -> None:
    params = {"k": k, "dim": dim, "largest": largest, "sorted": sorted}
    record("topk", {"x": x if x.dim() else x[None]}, params=params)


CALLS = {"topk": _topk}
