"""Scans that work a block at a time and carry a total, and their bugs."""

import numpy as np

import opcase

BLOCK = 32


def rows_of(x, dim):
    wide = np.float32 if x.dtype.itemsize == 2 else x.dtype
    return np.moveaxis(x, dim, 0).astype(wide)


def blocked_cumsum(bug):
    def cumsum(x, *, dim):
        rows, carry = rows_of(x, dim), 0
        for start in range(0, len(rows), BLOCK):
            block = rows[start : start + BLOCK]
            local = np.cumsum(block, axis=0)
            block[...] = local + carry
            carry = local[-1] if bug == "carry" else block[-1]
        return np.moveaxis(rows, 0, dim).astype(x.dtype)

    return cumsum


def shifted_logcumsumexp(bug):
    def logcumsumexp(x, *, dim):
        rows = rows_of(x, dim)
        lowest = np.finfo(rows.dtype).min
        top = np.full(rows.shape[1:], lowest)
        if bug == "global_shift":
            top = rows.max(axis=0, initial=lowest)
        total = np.zeros_like(top)
        with np.errstate(all="ignore"):
            for index, row in enumerate(rows):
                new_top = np.maximum(top, row)
                term = np.where(row == new_top, 1, np.exp(row - new_top))
                total = total * np.where(top == new_top, 1, np.exp(top - new_top)) + term
                top = new_top
                rows[index] = top + np.log(total)
        return np.moveaxis(rows, 0, dim).astype(x.dtype)

    return logcumsumexp


opcase.kernel("cumsum", "sound_scan")(blocked_cumsum(None))
opcase.kernel("cumsum", "cumsum_carries_one_block")(blocked_cumsum("carry"))
opcase.kernel("logcumsumexp", "sound_scan")(shifted_logcumsumexp(None))
opcase.kernel("logcumsumexp", "logcumsumexp_global_shift")(shifted_logcumsumexp("global_shift"))

EXPECTED = {
    "cumsum_carries_one_block": ("cumsum", "values", "y: "),
    "logcumsumexp_global_shift": ("logcumsumexp", "values", "-inf"),
}
