"""Choosing a kernel's calling convention, and importing only that one."""

import sys
from typing import Any

import numpy as np

from opcase.call.frame import Frame
from opcase.ops.dtypes import Array
from opcase.ops.registry import missing_extra


def frame_class(framework: str) -> type[Frame]:
    try:
        if framework == "torch":
            from opcase.call.torch_frame import TorchFrame

            return TorchFrame
        if framework == "jax":
            from opcase.call.jax_frame import JaxFrame

            return JaxFrame
    except ModuleNotFoundError as error:
        raise missing_extra(f'a kernel with framework="{framework}"', error) from None
    if framework == "c":
        from opcase.call.c_frame import CFrame

        return CFrame
    return Frame


def require_device(device: str) -> None:
    if device != "cpu":
        try:
            from opcase.call.device import check_device
        except ModuleNotFoundError as error:
            raise missing_extra(f"--device {device}", error) from None
        check_device(device)


def is_torch(tensor: object) -> bool:
    return "torch" in sys.modules and isinstance(tensor, sys.modules["torch"].Tensor)


def host_copy(tensor: Any) -> Array:
    """Any library's array as a dense NumPy one, in this machine's byte order."""
    if is_torch(tensor):
        from opcase.call.torch_frame import to_numpy

        return np.asarray(to_numpy(tensor))
    array = np.array(tensor, order="C")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
