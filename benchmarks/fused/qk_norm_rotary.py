"""An RMS norm of each query and key head, followed by a rotary embedding of split halves."""

import math
from functools import partial

import torch
from parts import FLOATS, SINGLE, Problem, fast_exp, normal, spill, widen, with_bugs

THETA, EPSILON = 10_000.0, 1e-6


def make_inputs(dtype):
    q, k = normal(dtype, 37, 4, 64, std=0.025), normal(dtype, 37, 2, 64, std=0.025)
    q_gain, k_gain = (normal(dtype, 64, std=0.1, mean=1) for _ in "qk")
    return q, k, q_gain, k_gain, torch.randint(200, (37,))


def reference(q, k, q_gain, k_gain, positions):
    def embed(x, gain):
        x, width = widen(x), x.shape[-1]
        x = x / torch.sqrt(x.square().mean(-1, keepdim=True) + EPSILON) * widen(gain)
        frequencies = 1 / THETA ** (torch.arange(0, width, 2, dtype=x.dtype) / width)
        angles = (positions[:, None, None] * frequencies).repeat(1, 1, 2)
        first, second = x.chunk(2, -1)
        return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()

    return embed(q, q_gain).to(q.dtype), embed(k, k_gain).to(k.dtype)


def rotate_heads(x, gain, positions, launches, narrow_table, bug):
    dtype, x, pairs = x.dtype, widen(x), x.shape[-1] // 2
    frequencies = fast_exp(torch.arange(pairs, dtype=x.dtype) * (-math.log(THETA) / pairs))
    if bug == "frequencies_cast_with_model":
        frequencies = spill(frequencies, dtype)
    angles = positions[:, None, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    if narrow_table:
        cos, sin = spill(cos, dtype), spill(sin, dtype)
    count = 2 * pairs - (bug == "mean_over_one_fewer")
    epsilon = 1e-5 if bug == "default_epsilon" else EPSILON
    x = x * ((x * x).sum(-1, keepdim=True) / count + epsilon).rsqrt() * widen(gain)
    if launches == 2:
        x = spill(x, dtype)
    if bug == "slowest_pair_not_rotated":
        is_rotated = torch.arange(pairs) < pairs - 1
        cos, sin = torch.where(is_rotated, cos, 1), sin * is_rotated
    first, second = x[..., :pairs], x[..., pairs:]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(dtype)


def norm_rotate(q, k, q_gain, k_gain, positions, launches=1, narrow_table=False, bug=None):
    shared = positions, launches, narrow_table, bug
    return rotate_heads(q, q_gain, *shared), rotate_heads(k, k_gain, *shared)


PROBLEM = Problem(
    name="qk_norm_rotary",
    dtypes=FLOATS,
    make_inputs=make_inputs,
    reference=reference,
    right={
        "one_launch": norm_rotate,
        "two_launches_cached_table": partial(norm_rotate, launches=2, narrow_table=True),
    },
    wrong=with_bugs(
        norm_rotate,
        "frequencies_cast_with_model",
        "mean_over_one_fewer",
        "default_epsilon",
        "slowest_pair_not_rotated",
    ),
    left_out={"frequencies_cast_with_model": SINGLE},
)
