"""The aten calls that amount to layer or RMS normalisation.

The backward calls are not told eps, so their cases have the op's default. Outside inference mode,
PyTorch splits rms_norm on a CPU into arithmetic that no translator can recognise.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opcase_kernels.common import Record


def _merged(shape: Sequence[int], **tensors: Tensor | None) -> dict[str, Tensor]:
    """The tensors that are present, with the normalised axes merged into one."""
    return {name: x.flatten(-len(shape)) for name, x in tensors.items() if x is not None}


def _layer_norm(
    record: Record,
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *_: Any,
) -> None:
    record("layer_norm", _merged(shape, x=x, weight=weight, bias=bias), params={"eps": eps})


def _layer_norm_backward(
    record: Record, dy: Tensor, x: Tensor, shape: Sequence[int], *arguments: Any
) -> None:
    _mean, _rstd, weight, bias, _wanted = arguments
    record("layer_norm_backward", _merged(shape, x=x, weight=weight, bias=bias, dy=dy))


def _rms_norm(
    record: Record,
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> None:
    if eps is None:
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    record("rms_norm", _merged(shape, x=x, weight=weight), params={"eps": eps})


def _rms_norm_backward(
    record: Record, dy: Tensor, x: Tensor, shape: Sequence[int], *arguments: Any
) -> None:
    _rstd, weight, _wanted = arguments
    record("rms_norm_backward", _merged(shape, x=x, weight=weight, dy=dy))


CALLS = {
    "layer_norm": _layer_norm,
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "rms_norm": _rms_norm,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
}
