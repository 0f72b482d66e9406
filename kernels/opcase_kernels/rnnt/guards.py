"""The kernels' check of the values that they use as indices."""

from typing import Any, Protocol

import opcase


class Listable(Protocol):
    def tolist(self) -> Any: ...


def checked_items(
    shape: tuple[int, ...],
    targets: Listable,
    logit_lengths: Listable | None,
    target_lengths: Listable | None,
) -> list[tuple[int, list[int]]]:
    """Each item's number of frames, and its labels without padding."""
    B, T, points, V = shape
    frames = [T] * B if logit_lengths is None else logit_lengths.tolist()
    counts = [points - 1] * B if target_lengths is None else target_lengths.tolist()
    _check_range("logit_lengths", frames, T)
    _check_range("target_lengths", counts, points - 1)
    labels = [row[:count] for row, count in zip(targets.tolist(), counts, strict=True)]
    for row in labels:
        _check_range("targets", row, V - 1)
    return list(zip(frames, labels, strict=True))


def _check_range(name: str, values: list[int], most: int) -> None:
    for value in values:
        if not 0 <= value <= most:
            raise opcase.BadParam(f"{name} holds {value}, out of range 0..{most}")
