"""How MLU-OPS' reduce names its axes and modes."""

import opcase
from opcase_kernels.common import Shape

PREFIX = "REDUCE_TENSOR_"
EXTREMES = ("MAX", "MIN", "MAX_LAST_INDEX", "MIN_LAST_INDEX")


def reduced_axes(rank: int, axis: int, axises: Shape) -> Shape:
    axes = axises or (axis,)
    if axes == (-1,):
        return tuple(range(rank))
    if len(set(axes)) < len(axes) or not all(0 <= each < rank for each in axes):
        raise opcase.BadParam(
            f"the axes {list(axes)} must be distinct axes of x, of rank {rank}, or -1 alone for all"
        )
    return tuple(sorted(axes))


def result_shape(spec: opcase.Spec) -> Shape:
    """The dims that the case gives the outputs."""
    return next(tensor.shape for name in ("y", "indices") if (tensor := spec.get(name)))
