"""The numpy kernels' own guards, in the order in which MLU-OPS checks them."""

from collections.abc import Mapping

import opcase
from opcase_kernels.common import Array

_RANKS = {"opt_boundary": 2, "ans": 1, "ans_grad": 1}


def check_tensors(given: Mapping[str, Array | None]) -> None:
    for name, tensor in given.items():
        if tensor is None and name != "opt_boundary":
            raise opcase.BadParam(f"{name} is missing")
    tensors = {name: tensor for name, tensor in given.items() if tensor is not None}
    for name, tensor in tensors.items():
        if tensor.ndim != (rank := _RANKS.get(name, 3)):
            raise opcase.BadParam(f"{name} must be rank {rank} but is rank {tensor.ndim}")

    px = tensors["px"]
    (B, S, width), T = px.shape, tensors["py"].shape[2]
    shapes = dict.fromkeys(("px", "px_grad"), (B, S, width))
    shapes |= dict.fromkeys(("py", "py_grad"), (B, S + 1, T))
    wanted = shapes | {
        "opt_boundary": (B, 4),
        "p": (B, S + 1, T + 1),
        "ans": (B,),
        "ans_grad": (B,),
    }

    def wrong_shape(name: str) -> opcase.BadParam:
        found = list(tensors[name].shape)
        return opcase.BadParam(f"{name} has shape {found} but must be {list(wanted[name])}")

    for name, tensor in tensors.items():
        if name != "opt_boundary" and len(tensor) != B:
            raise wrong_shape(name)
    if width not in (T + 1, T):
        raise opcase.NotSupported(
            f"px has shape {list(px.shape)} but its last size must be "
            f"{T + 1} (regular) or {T} (modified)"
        )
    for name, tensor in tensors.items():
        if tensor.shape != wanted[name]:
            raise wrong_shape(name)

    choices = {"px": ("float32", "float64"), "opt_boundary": ("int64", "int32")}
    for name, tensor in tensors.items():
        allowed = choices.get(name, (px.dtype.name,))
        if tensor.dtype.name not in allowed:
            raise opcase.NotSupported(
                f"{name} has dtype {tensor.dtype.name} but must be {' or '.join(allowed)}"
            )


def checked_boxes(rows: list[list[int]] | None, B: int, S: int, T: int) -> list[list[int]]:
    """Each item's (s0, t0, s1, t1). Python's integers keep all 64 bits for the comparison."""
    if rows is None:
        return [[0, 0, S, T]] * B
    for b, row in enumerate(rows):
        if not all(0 <= entry <= most for entry, most in zip(row, (S, T, S, T), strict=True)):
            raise opcase.BadParam(f"opt_boundary[{b}] is {row}, out of range for S={S}, T={T}")
    return rows
