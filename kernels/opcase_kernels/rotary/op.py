"""Signatures and references of the rotary position embedding and its gradient."""

from typing import Any

import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.common import FLOATS, AnyArray, Array, Inputs, Shape


def _sines(rng: opcase.Rng, shape: Shape, cos: Array) -> Array:
    """Arbitrary angles: real frequencies leave most pairs of a short sequence nearly unturned."""
    return np.asarray(np.copysign(np.sqrt(np.maximum(1 - cos * cos, 0)), rng.uniform(-1, 1, shape)))


_HEADS = "F[B, H, S, D]"
_TABLES: Inputs = {
    "cos": "F[P, pairs]",
    "sin": Tensor("F[P, pairs]", data=_sines),
    "positions": Tensor("I[B, S]?", data=lambda rng, shape, P: rng.integers(0, P, shape)),
}
_SHARED: dict[str, Any] = {
    "dtypes": {"F": FLOATS, "I": ("int64", "int32")},
    "defaults": {"B": 2, "H": 3, "S": 5, "D": 8, "P": lambda S: S + 6, "pairs": lambda D: D // 2},
    "where": ["2 * pairs <= D", "P >= 1", "positions.present or S <= P"],
    "opt_in": ["interleaved"],
    "work": "6 * B * H * S * pairs",
    "portable": True,
}


@opcase.op(inputs={"x": _HEADS, **_TABLES}, outputs={"y": _HEADS}, **_SHARED)
def rotary_embedding(
    x: AnyArray,
    cos: AnyArray,
    sin: AnyArray,
    positions: AnyArray | None,
    *,
    interleaved: bool = False,
) -> AnyArray:
    """Turns each pair (a, b) of a head's features into (a cos - b sin, a sin + b cos).

    x is [batch, heads, tokens, features]. Token s takes row s of the tables, or row
    positions[b, s]; a position outside [0, P) is BAD_PARAM. Pair i is features i and i + pairs
    (GPT-NeoX, Llama), or 2i and 2i + 1 if `interleaved` (GPT-J). Features from 2 * pairs on are
    copied.
    """
    xp = opcase.namespace(x)
    rows, pairs = cos.shape
    if positions is None:
        positions = xp.arange(x.shape[2])[None]
    if xp.any((positions < 0) | (positions >= rows)):
        raise opcase.BadParam(f"positions must be in [0, {rows})")
    cos, sin = cos[positions[:, None]], sin[positions[:, None]]
    paired, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
    if interleaved:
        a, b = paired[..., ::2], paired[..., 1::2]
    else:
        a, b = paired[..., :pairs], paired[..., pairs:]
    turned = xp.stack([a * cos - b * sin, a * sin + b * cos], axis=-1 if interleaved else -2)
    turned = xp.reshape(turned, paired.shape)
    return xp.concat([turned, rest], axis=-1) if rest.shape[-1] else turned


@opcase.op(
    inputs={"dy": _HEADS, **_TABLES},
    outputs={"dx": _HEADS},
    forward="rotary_embedding",
    gradients={"dx": "x", "dy": "y"},
    **_SHARED,
)
def rotary_embedding_backward(
    dy: AnyArray,
    cos: AnyArray,
    sin: AnyArray,
    positions: AnyArray | None,
    *,
    interleaved: bool = False,
) -> AnyArray:
    """The gradient of rotary_embedding: dy, turned the other way. The tables get none."""
    return rotary_embedding(dy, cos, -sin, positions, interleaved=interleaved)
