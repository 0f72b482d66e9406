"""PyTorch's calls as elementwise ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opcase_kernels.common import Record, in_place, written


def _unary(op: str, **params: Any) -> Callable[..., None]:
    def translate(record: Record, x: Tensor, *, out: Tensor | None = None) -> None:
        record(op, {"x": x}, params=params, outputs=written("y", out, x))

    return translate


def _div(
    record: Record, x: Any, y: Any, *, rounding_mode: str | None = None, out: Tensor | None = None
) -> None:
    if rounding_mode is not None or not isinstance(x, Tensor) or not x.is_floating_point():
        return
    if isinstance(y, int | float):
        y = x.new_tensor(y)
    if isinstance(y, Tensor) and y.dtype == x.dtype:
        record("div", {"x": x, "y": y}, outputs=written("z", out, x))


def _logspace(
    record: Record,
    start: Any,
    end: Any,
    steps: int,
    base: float = 10.0,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    **_: Any,
) -> None:
    dtype = (dtype or torch.get_default_dtype()) if out is None else out.dtype
    if dtype.is_complex:
        return
    # For an integer result, PyTorch drops the fractions of both ends.
    number = float if dtype.is_floating_point or steps == 1 else int
    params = {"start": float(number(start)), "end": float(number(end)), "steps": steps}
    name = str(dtype).removeprefix("torch.")
    record("logspace", {}, params={**params, "base": float(base), "F": name})


_PLAIN = {
    "abs": _unary("abs"),
    "div": _div,
    "log": _unary("log", log_base="MLUOP_LOG_E"),
    "log2": _unary("log", log_base="MLUOP_LOG_2"),
    "log10": _unary("log", log_base="MLUOP_LOG_10"),
    "sqrt": _unary("sqrt"),
}
CALLS = {
    **_PLAIN,
    **{f"{name}_": in_place(translate) for name, translate in _PLAIN.items()},
    "lgamma": _unary("lgamma"),
    "lgamma_": _unary("lgamma", inplace=True),
    "logspace": _logspace,
}
