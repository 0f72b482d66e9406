"""Rotary embedding kernels with one bug each."""

import numpy as np
from planting import register, wide


def rotary_embedding(bug, x, cos, sin, positions, *, interleaved):
    pairs = cos.shape[1]
    y = np.zeros_like(wide(x)) if bug == "rotary_tail_not_copied" else wide(x).copy()
    first = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    for item in range(len(x)):
        if positions is None:
            rows = np.arange(x.shape[2])
        else:
            rows = positions[0 if bug == "rotary_first_positions_for_all" else item]
        c, s = wide(cos[rows]), wide(sin[rows])
        a, b = wide(x[item, ..., first]), wide(x[item, ..., second])
        y[item, ..., first] = a * c - b * s
        if bug == "rotary_reads_turned_half":
            a = y[item, ..., first]
        y[item, ..., second] = a * s + b * c
    return y.astype(x.dtype)


register("sound_rotary", rotary_embedding)
register("rotary_reads_turned_half", rotary_embedding)
register("rotary_first_positions_for_all", rotary_embedding)
register("rotary_tail_not_copied", rotary_embedding)

EXPECTED = {
    "rotary_reads_turned_half": ("rotary_embedding", "values", "only the last columns"),
    "rotary_first_positions_for_all": ("rotary_embedding", "values", "only batch >= 1"),
    "rotary_tail_not_copied": ("rotary_embedding", "values", "all zero"),
}
