"""Attention with a window, a soft cap and its log-sum-exp, however the keys are stored."""

from typing import Any

import numpy as np

import opcase
from opcase_kernels.common import Array, Outputs, Shape

RULES = ("window_left >= -1 and window_right >= -1", "softcap >= 0")
OPTIONS = ("window_left", "window_right", "softcap")
# The log-sum-exp is kept wide, as it is there to merge partial results.
LSE_TYPE: dict[str, Any] = {"W": "'float64' if F == 'float64' else 'float32'"}


def features(rng: opcase.Rng, shape: Shape) -> Array:
    """Scores of unit variance: smaller ones would give every key nearly the same weight."""
    return rng.normal(0, 1, shape)


def _is_right_lse(out: Outputs, expected: Outputs, roundoff: float) -> Array:
    """A wide output may still come from scores that were rounded to 16 bits."""
    got, lse = out["lse"], expected["lse"]
    is_near = np.abs(got - lse) <= 4 * roundoff * (1 + np.abs(lse))
    return np.where(np.isinf(lse), np.isinf(got), is_near)


def lse_of(dims: str) -> opcase.Tensor:
    return opcase.Tensor(f"W[{dims}]", accept=_is_right_lse)


def band(
    queries: int, keys: int, offset: int | Array, is_causal: bool, left: int, right: int
) -> Array:
    """Which keys each query sees, where query i stands at key i + offset."""
    ahead = np.arange(keys) - (np.arange(queries)[:, None] + offset)
    right = 0 if is_causal else right
    return np.asarray(((left < 0) | (ahead >= -left)) & ((right < 0) | (ahead <= right)))


def attend(
    q: Array,
    k: Array,
    v: Array,
    visible: Array,
    scale: float | None,
    softcap: float,
    bias: Array | None = None,
) -> tuple[Array, Array]:
    """The output and the log-sum-exp. Tensors end in the axes heads, tokens and features."""
    k, v = (tensor.repeat(q.shape[-3] // tensor.shape[-3], -3) for tensor in (k, v))
    scores = (q.shape[-1] ** -0.5 if scale is None else scale) * q @ k.swapaxes(-1, -2)
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    scores = np.where(visible, scores if bias is None else scores + bias, -np.inf)
    peak = scores.max(-1, keepdims=True, initial=-np.inf)
    is_keyless = peak == -np.inf
    weights = np.exp(scores - np.where(is_keyless, 0, peak))
    total = np.where(is_keyless, 1, weights.sum(-1, keepdims=True))
    return (weights / total) @ v, (peak + np.log(total))[..., 0]
