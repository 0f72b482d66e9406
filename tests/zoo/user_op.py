"""An op as a user would declare it, and kernels with bugs. Its cases are in user_op_cases/."""

from typing import Literal

import numpy as np

import opcase

TILE = 32


def past_the_end(x, lengths):
    return np.broadcast_to(np.arange(x.shape[1])[:, None] >= lengths[:, None, None], x.shape)


@opcase.op(
    inputs={"x": "F[B, T, C]", "lengths": "I[B]", "gain": "F[C]?"},
    outputs={"y": "F[B, C]"},
    dtypes={"F": ["float32", "float16", "bfloat16", "float64"], "I": ["int32", "int64"]},
    where=["eps > 0"],
    data={"lengths": lambda rng, B, T: np.where(np.arange(B), rng.integers(0, T + 1, B), T)},
    unread={"x": past_the_end},
    work="B * T * C",
)
def ragged_pool(
    x,
    lengths,
    gain,
    *,
    mode: Literal["mean", "rms"] = "mean",
    eps: float = 1e-6,
    skip: int = 0,
    centre: bool = False,
):
    """The mean, or √(mean square + eps), of each sequence's steps from `skip` to its length.

    No steps have the mean 0. `centre` subtracts the mean over channels, before the gain.
    """
    steps = np.arange(x.shape[1])[:, None]
    inside = (steps >= skip) & (steps < lengths[:, None, None])
    terms = np.where(inside, x * x if mode == "rms" else x, 0)
    y = terms.sum(1) / np.maximum(inside.sum(1), 1).astype(x.dtype)
    if mode == "rms":
        y = np.sqrt(y + eps)
    if centre and y.size:
        y = y - y.mean(-1, keepdims=True)
    return y if gain is None else y * gain


def dense_view(array):
    """What a kernel sees that takes the pointer and ignores the strides."""
    steps = np.empty(array.shape, array.dtype).strides
    return np.lib.stride_tricks.as_strided(
        array.view(f"u{array.itemsize}"), array.shape, steps
    ).view(array.dtype)


def total_of(steps, mode, bug):
    wide = np.float64 if steps.dtype == np.float64 else np.float32
    total = np.zeros(steps.shape[1], wide)
    for start in range(0, len(steps), TILE):
        tile = steps[start : start + TILE].astype(wide)
        if bug == "tail" and start and len(tile) < TILE:
            break
        total += (tile * tile if mode == "rms" else tile).sum(0)
        if bug == "accumulator":
            total = total.astype(steps.dtype).astype(wide)
    return total


def pooling(bug):
    cached_gains = {}

    def pool(x, lengths, gain, *, mode, eps, skip, centre, spec, out):
        if bug != "guard":
            opcase.validate("ragged_pool", spec, mode=mode, eps=eps, skip=skip, centre=centre)
        (y,) = out
        if bug == "strides":
            x = dense_view(x)
        if bug == "int32":
            lengths = np.ascontiguousarray(lengths).view(np.int32)
        if bug == "state" and gain is not None:
            gain = cached_gains.setdefault((gain.ctypes.data, gain.shape, gain.dtype), gain.copy())
        for item, sequence in enumerate(x):
            end = max(int(lengths[item]) + (bug == "boundary"), 0)
            steps = sequence[max(skip, 0) : end]
            if bug == "unwritten" and not len(steps):
                continue
            count = len(steps) if bug == "empty" else max(len(steps), 1)
            row = total_of(steps, mode, bug) / count
            if mode == "rms":
                row = np.sqrt(row) + eps if bug == "eps" else np.sqrt(row + eps)
            if centre and row.size:
                row -= row.mean()
            y[item] = row if gain is None else row * gain.astype(row.dtype)
            if bug == "scratch":
                sequence[end:] = 0
        if bug == "overrun" and y.size and y.flags.c_contiguous:
            # The last store is a whole vector of four, whatever is left of the output.
            flat = y.reshape(-1).view(f"u{y.itemsize}")
            np.lib.stride_tricks.as_strided(flat, (y.size + -y.size % 4,))[y.size :] = 0

    return np.errstate(all="ignore")(pool)


for backend, bug in {
    "sound_user_op": None,
    "pool_int64_as_int32": "int32",
    "pool_one_step_too_many": "boundary",
    "pool_drops_last_tile": "tail",
    "pool_ignores_strides": "strides",
    "pool_leaves_empty_unwritten": "unwritten",
    "pool_divides_by_zero": "empty",
    "pool_eps_outside_root": "eps",
    "pool_narrow_accumulator": "accumulator",
    "pool_zeroes_the_padding": "scratch",
    "pool_stores_whole_vectors": "overrun",
    "pool_caches_the_gain": "state",
    "pool_without_guards": "guard",
}.items():
    opcase.kernel("ragged_pool", backend, guards=True)(pooling(bug))

EXPECTED = {
    "pool_int64_as_int32": ("ragged_pool", "values", "lengths as int64"),
    "pool_one_step_too_many": ("ragged_pool", "values", "y: "),
    "pool_drops_last_tile": ("ragged_pool", "values", "y: "),
    "pool_ignores_strides": ("ragged_pool", "values", "with strided buffers"),
    "pool_leaves_empty_unwritten": ("ragged_pool", "values", "never written"),
    "pool_divides_by_zero": ("ragged_pool", "values", "nan"),
    "pool_eps_outside_root": ("ragged_pool", "values", "y: "),
    "pool_narrow_accumulator": ("ragged_pool", "values", "y: "),
    "pool_zeroes_the_padding": ("ragged_pool", "memory", "the input x was modified"),
    "pool_stores_whole_vectors": ("ragged_pool", "memory", "overrun"),
    "pool_caches_the_gain": ("ragged_pool", "values", "other data at the same addresses"),
    "pool_without_guards": ("ragged_pool", "not-refused", "BAD_PARAM"),
}
