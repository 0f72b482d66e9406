"""The aten calls that amount to an activation function."""

from torch import Tensor

from opcase_kernels.common import Record, in_place, written


def _gelu(
    record: Record, x: Tensor, *, approximate: str = "none", out: Tensor | None = None
) -> None:
    record("gelu", {"x": x}, params={"approximate": approximate}, outputs=written("y", out, x))


def _silu(record: Record, x: Tensor, *, out: Tensor | None = None) -> None:
    record("silu", {"x": x}, outputs=written("y", out, x))


CALLS = {"gelu": _gelu, "gelu_": in_place(_gelu), "silu": _silu, "silu_": in_place(_silu)}
