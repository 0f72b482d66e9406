"""PyTorch's reductions. A call that changes the dtype is no call of `reduce`."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opcase_kernels.common import Record
from opcase_kernels.reduce.axes import PREFIX

Dims = int | Sequence[int] | None


def _record(record: Record, x: Tensor, kind: str, dim: Dims, keepdim: bool, **params: Any) -> None:
    dims = (dim,) if isinstance(dim, int) else tuple(dim or ())
    axises = tuple(each % x.dim() for each in dims) if dims and x.dim() else (-1,)
    params |= {"mode": PREFIX + kind, "axises": axises, "keep_dims": keepdim}
    record("reduce", {"x": x}, params=params)


def _fold(
    kind: str,
    record: Record,
    x: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    **_: Any,
) -> None:
    # Without a dtype, PyTorch sums and multiplies integers into int64.
    if x.dtype == (dtype or (x.dtype if x.is_floating_point() else torch.int64)):
        _record(record, x, kind, dim, keepdim)


def _logical(
    kind: str, record: Record, x: Tensor, dim: Dims = None, keepdim: bool = False, **_: Any
) -> None:
    # Unlike the other reductions, these take an empty list as no axes.
    if x.dtype in (torch.bool, torch.uint8) and dim not in ([], ()):
        _record(record, x, kind, dim, keepdim)


def _extreme(
    kind: str,
    indices: str,
    record: Record,
    x: Tensor,
    dim: Dims | Tensor = None,
    keepdim: bool = False,
    **_: Any,
) -> None:
    if isinstance(dim, Tensor):  # the elementwise overload of max and min
        return
    if indices == "ONLY" and (dim is None or not x.dim()):
        x, dim, keepdim = x.reshape(-1), 0, False
    elif dim is None or not x.dim():
        indices = "NO"
    is_indices = f"{PREFIX}{indices}_INDICES"
    _record(record, x, kind, dim, keepdim, is_indices=is_indices, nan_prop="PROPAGATE_NAN")


def _norm(
    record: Record,
    x: Tensor,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    **_: Any,
) -> None:
    if dtype not in (None, x.dtype) or not 0 <= ord < math.inf:
        return
    if ord in (1, 2):
        _record(record, x, f"NORM{int(ord)}", dim, keepdim)
    else:
        _record(record, x, "NORMP", dim, keepdim, p=float(ord))


CALLS = {
    "sum": partial(_fold, "ADD"),
    "mean": partial(_fold, "AVG"),
    "prod": partial(_fold, "MUL"),
    "all": partial(_logical, "AND"),
    "any": partial(_logical, "OR"),
    "amax": partial(_extreme, "MAX", "NO"),
    "amin": partial(_extreme, "MIN", "NO"),
    "max": partial(_extreme, "MAX", "FLATTENED"),
    "min": partial(_extreme, "MIN", "FLATTENED"),
    "argmax": partial(_extreme, "MAX", "ONLY"),
    "argmin": partial(_extreme, "MIN", "ONLY"),
    "linalg_vector_norm": _norm,
}
