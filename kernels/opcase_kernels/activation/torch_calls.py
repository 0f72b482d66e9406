"""The aten calls that amount to an activation function."""

from typing import Any

from torch import Tensor

from opcase_kernels.common import Record


def _gelu(record: Record, x: Tensor, *, approximate: str = "none", **_: Any) -> None:
    record("gelu", {"x": x}, params={"approximate": approximate})


def _silu(record: Record, x: Tensor, **_: Any) -> None:
    record("silu", {"x": x})


CALLS = {"gelu": _gelu, "gelu_": _gelu, "silu": _silu, "silu_": _silu}
