"""Choosing a path for a convolution from its description alone."""

import functools
import math
from dataclasses import dataclass

from opcase_kernels.common import Shape, dtype_named
from opcase_kernels.convolution import winograd
from opcase_kernels.convolution.problem import Problem

DIRECT = "CONVOLUTION_FWD_ALGO_DIRECT"
GEMM = "CONVOLUTION_FWD_ALGO_GEMM"
WINOGRAD = "CONVOLUTION_FWD_ALGO_WINOGRAD"
AUTO = "CONVOLUTION_FWD_ALGO_AUTO"

_WINOGRAD_BYTES = 2**31
# From here on Winograd is about as fast as GEMM, with under half the workspace.
_WINOGRAD_LEAST_CHANNELS = 32
_GEMM_BYTES = 2**30


@dataclass(frozen=True)
class ConvParameters:
    """What a choice is remembered under: the 11 fields of TensorFlow's class of this name."""

    batch: int
    in_channels: int
    input_size: Shape
    data_format: str
    out_channels: int
    filter_size: Shape
    dilations: Shape
    strides: Shape
    # Both sides of each axis together.
    paddings: Shape
    dtype: str
    device_id: int = 0

    @classmethod
    def of(cls, problem: Problem) -> "ConvParameters":
        return cls(
            batch=problem.x_shape[0],
            in_channels=problem.x_shape[1],
            input_size=problem.x_shape[2:],
            data_format=problem.data_format,
            out_channels=problem.w_shape[0],
            filter_size=problem.w_shape[2:],
            dilations=problem.dilations,
            strides=problem.strides,
            paddings=tuple(map(sum, zip(problem.before, problem.after, strict=True))),
            dtype=problem.dtype,
        )

    @property
    def winograd_bytes(self) -> int:
        """The size in TensorFlow's rule, which ignores the filter and a third spatial axis."""
        batch = 16 * -(-self.batch // 16)
        channels = max(self.in_channels, self.out_channels)
        return batch * channels * math.prod(self.input_size[:2]) * dtype_named(self.dtype).itemsize

    @property
    def includes_winograd(self) -> bool:
        return self.winograd_bytes < _WINOGRAD_BYTES

    @property
    def suits_winograd(self) -> bool:
        return winograd.applies(self.filter_size, self.strides, self.dilations)

    @property
    def gemm_bytes(self) -> int:
        """About the size of the matrix of windows, which is float32 for 16-bit tensors."""
        images = self.batch * self.in_channels * math.prod(self.input_size)
        windows = images * math.prod(self.filter_size) // math.prod(self.strides)
        return windows * max(dtype_named(self.dtype).itemsize, 4)


@functools.lru_cache(maxsize=1024)
def select(key: ConvParameters) -> str:
    is_wide = min(key.in_channels, key.out_channels) >= _WINOGRAD_LEAST_CHANNELS
    if is_wide and key.suits_winograd and key.includes_winograd:
        return WINOGRAD
    return GEMM if key.gemm_bytes <= _GEMM_BYTES else DIRECT


def resolve(algo: str, key: ConvParameters) -> str:
    """The path to take. Where Winograd is asked for and does not apply, the selector chooses."""
    return select(key) if algo == AUTO or (algo == WINOGRAD and not key.suits_winograd) else algo
