"""The aten calls that amount to an activation function."""

from typing import Any

from torch import Tensor

from opcase_kernels.common import Record, in_place, written


def _gelu(
    record: Record, x: Tensor, *, approximate: str = "none", out: Tensor | None = None
) -> None:
    record("gelu", {"x": x}, params={"approximate": approximate}, outputs=written("y", out, x))


def _silu(record: Record, x: Tensor, *, out: Tensor | None = None) -> None:
    record("silu", {"x": x}, outputs=written("y", out, x))


def _gelu_backward(
    record: Record, dy: Tensor, x: Tensor, *, approximate: str = "none", **_: Any
) -> None:
    record("gelu_backward", {"x": x, "dy": dy}, params={"approximate": approximate})


def _silu_backward(record: Record, dy: Tensor, x: Tensor, **_: Any) -> None:
    record("silu_backward", {"x": x, "dy": dy})


CALLS = {
    "gelu": _gelu,
    "gelu_": in_place(_gelu),
    "gelu_backward": _gelu_backward,
    "silu": _silu,
    "silu_": in_place(_silu),
    "silu_backward": _silu_backward,
}
