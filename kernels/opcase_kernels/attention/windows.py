"""Attention with a window, a soft cap and its log-sum-exp, however the keys are stored."""

from typing import Any

import numpy as np

import opcase
from opcase_kernels.attention import heads
from opcase_kernels.common import AnyArray, Array, Outputs, Shape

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
    q: AnyArray, k: AnyArray, offset: int | AnyArray, is_causal: bool, left: int, right: int
) -> AnyArray:
    """Which keys each query sees, where query i stands at key i + offset. It has four axes."""
    xp = opcase.namespace(q)
    i, j = xp.arange(q.shape[2])[None, None, :, None], xp.arange(k.shape[2])
    ahead = j - (i + offset)
    right = 0 if is_causal else right
    return ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))


def attend(
    q: AnyArray,
    k: AnyArray,
    v: AnyArray,
    visible: AnyArray,
    scale: float | None,
    softcap: float,
    mask: AnyArray | None = None,
) -> heads.Results:
    """The output and the log-sum-exp. Tensors are [batch, heads, tokens, features]."""
    factor = q.shape[3] ** -0.5 if scale is None else scale

    def block(
        q: AnyArray, k: AnyArray, v: AnyArray, mask: AnyArray | None, visible: AnyArray
    ) -> heads.Results:
        scores = heads.product(factor * q, k.swapaxes(2, 3))
        if softcap:
            scores = softcap * opcase.namespace(q).tanh(scores / softcap)
        weights, lse = heads.softmax(scores, mask, visible)
        return heads.product(weights, v), lse

    return heads.in_blocks(block, q, k, v, mask, visible)
