"""PyTorch's scans. A call that changes the dtype is no call of ours."""

from typing import Any

import torch
from torch import Tensor

from opcase_kernels.common import Record


def _cumsum(
    record: Record, x: Tensor, dim: int, *, dtype: torch.dtype | None = None, **_: Any
) -> None:
    # Without a dtype, PyTorch sums integers into int64.
    if x.dtype == (dtype or (x.dtype if x.is_floating_point() else torch.int64)):
        record("cumsum", {"x": x if x.dim() else x[None]}, params={"dim": dim})


def _logcumsumexp(record: Record, x: Tensor, dim: int, **_: Any) -> None:
    record("logcumsumexp", {"x": x if x.dim() else x[None]}, params={"dim": dim})


CALLS = {"cumsum": _cumsum, "logcumsumexp": _logcumsumexp}
