"""Layer and RMS normalisation kernels with one bug each."""

import numpy as np
from planting import register, wide


def standardised(bug, x, eps, centre):
    cols, values = x.shape[-1], wide(x)
    mean = values.mean(-1, keepdims=True) if centre else 0
    with np.errstate(all="ignore"):
        squares = wide(x * x) if bug == "norm_squares_in_half" else values * values
        # The one-pass variance of many fused kernels.
        variance = np.maximum(squares.mean(-1, keepdims=True) - mean * mean, 0)
    if centre and cols < 8:  # among many short rows, some are nearly constant, and that cancels
        variance = np.square(values - mean).mean(-1, keepdims=True)
    if bug == "norm_unbiased_variance":
        variance *= cols / max(cols - 1, 1)
    if bug == "norm_fixed_eps":
        eps = 1e-5
    spread = np.sqrt(variance) + eps if bug == "norm_eps_outside_root" else np.sqrt(variance + eps)
    return (values - mean) / spread, spread


def layer_norm(bug, x, weight, bias, *, eps, centre=True):
    y, _ = standardised(bug, x, eps, centre)
    y = y * (1 if weight is None else wide(weight)) + (0 if bias is None else wide(bias))
    return y.astype(x.dtype)


def rms_norm(bug, x, weight, *, eps):
    return layer_norm(bug, x, weight, None, eps=eps, centre=False)


def layer_norm_backward(bug, x, weight, bias, dy, *, eps, centre=True):
    unit, spread = standardised(bug, x, eps, centre)
    g = wide(dy) * (1 if weight is None else wide(weight))
    dx = g - unit * (g * unit).mean(-1, keepdims=True)
    if centre and bug != "norm_mean_held_constant":
        dx -= g.mean(-1, keepdims=True)

    def over_rows(terms):
        terms = terms.reshape(-1, x.shape[-1])
        if bug == "norm_drops_last_row_block" and len(terms) > 32:
            terms = terms[: len(terms) // 32 * 32]
        return terms.sum(0).astype(x.dtype)

    return (
        (dx / spread).astype(x.dtype),
        None if weight is None else over_rows(wide(dy) * unit),
        None if bias is None else over_rows(wide(dy)),
    )


def rms_norm_backward(bug, x, weight, dy, *, eps):
    return layer_norm_backward(bug, x, weight, None, dy, eps=eps, centre=False)[:2]


register("sound_normalization", layer_norm, layer_norm_backward, rms_norm, rms_norm_backward)
register("norm_eps_outside_root", rms_norm)
register("norm_squares_in_half", rms_norm)
register("norm_unbiased_variance", layer_norm)
register("norm_fixed_eps", layer_norm)
register("norm_mean_held_constant", layer_norm_backward)
register("norm_drops_last_row_block", rms_norm_backward)

EXPECTED = {
    "norm_eps_outside_root": ("rms_norm", "values", "elements are wrong"),
    "norm_squares_in_half": ("rms_norm", "values", "all zero"),
    "norm_unbiased_variance": ("layer_norm", "values", "elements are wrong"),
    "norm_fixed_eps": ("layer_norm", "values", "elements are wrong"),
    "norm_mean_held_constant": ("layer_norm_backward", "values", "dx: "),
    "norm_drops_last_row_block": ("rms_norm_backward", "values", "dweight: "),
}
