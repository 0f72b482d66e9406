"""PyTorch's Fourier transforms as `fft`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opcase_kernels.common import Record


def _transform(
    record: Record,
    x: Tensor,
    dim: Sequence[int],
    normalization: int,
    result: torch.dtype,
    *,
    direction: int = 0,
    last_length: int | None = None,
) -> None:
    rank = len(dim)
    if rank not in (1, 2):
        return
    x = x.movedim(tuple(dim), tuple(range(-rank, 0)))
    if x.ndim > rank + 1:
        x = x.flatten(0, -rank - 1)
    n = (*x.shape[-rank:-1], last_length or x.shape[-1])
    # `normalization` is 0 for none, 1 for 1/√n and 2 for 1/n.
    scale = math.prod(n) ** (-normalization / 2)
    params = {"rank": rank, "n": n, "direction": direction, "scale_factor": scale}
    record("fft", {"x": x}, params={**params, "Y": str(result).removeprefix("torch.")})


def _c2c(record: Record, x: Tensor, dim: Sequence[int], normalization: int, forward: bool) -> None:
    _transform(record, x, dim, normalization, x.dtype, direction=int(not forward))


def _r2c(record: Record, x: Tensor, dim: Sequence[int], normalization: int, onesided: bool) -> None:
    # A two-sided result is the one-sided transform and its mirror image.
    _transform(record, x, dim, normalization, x.dtype.to_complex())


def _c2r(record: Record, x: Tensor, dim: Sequence[int], normalization: int, length: int) -> None:
    _transform(record, x, dim, normalization, x.dtype.to_real(), direction=1, last_length=length)


CALLS = {"_fft_c2c": _c2c, "_fft_r2c": _r2c, "_fft_c2r": _c2r}
