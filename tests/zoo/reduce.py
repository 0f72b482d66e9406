"""A running maximum or minimum with its index, and its bugs."""

import numpy as np

import opcase

MODES = [f"REDUCE_TENSOR_{end}{tie}" for end in ("MAX", "MIN") for tie in ("", "_LAST_INDEX")]


def running(bug):
    def reduce(x, *, spec, mode, axis, is_indices):
        sign = 1 if "MAX" in mode else -1
        rows = x.reshape(-1) if axis == -1 else np.moveaxis(x, axis, 0)
        is_integer = x.dtype.kind == "i"
        rows = rows.astype(np.int64 if is_integer else np.float64)
        worst = -sign * np.inf
        if is_integer:
            worst = np.iinfo(x.dtype).min if sign > 0 else np.iinfo(x.dtype).max
        best = np.full(rows.shape[1:], 0 if bug == "zero" else worst, rows.dtype)
        where = np.zeros(best.shape, np.int64)
        seen = np.full(best.shape, bug == "zero")
        ties_win = "LAST_INDEX" in mode or bug == "ties"
        for index, row in enumerate(rows):
            better = (row > best if sign > 0 else row < best) | (ties_win & (row == best))
            better |= ~seen & (~np.isnan(row) | (index == 0) | (ties_win & np.isnan(best)))
            best, where = np.where(better, row, best), np.where(better, index, where)
            seen |= ~np.isnan(row)
        return tuple(
            tensor and values.astype(x.dtype if name == "y" else tensor.dtype).reshape(tensor.shape)
            for name, values in (("y", best), ("indices", where))
            for tensor in [spec[name]]
        )

    return reduce


for backend, bug in {
    "sound_reduce": None,
    "reduce_starts_from_zero": "zero",
    "reduce_keeps_last_tie": "ties",
}.items():
    opcase.kernel("reduce", backend, params={"mode": MODES})(running(bug))

EXPECTED = {
    "reduce_starts_from_zero": ("reduce", "values", "y: "),
    "reduce_keeps_last_tie": ("reduce", "values", "indices: "),
}
