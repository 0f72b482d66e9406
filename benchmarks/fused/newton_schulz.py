"""Muon's five Newton-Schulz steps, which bring each matrix of a batch close to orthogonal."""

from functools import partial

import torch
from parts import BRAIN, SINGLE, Problem, blocked_mma, normal, spill, widen, with_bugs

A, B, C = 3.4445, -4.7750, 2.0315
STEPS = 5
EPSILON = 1e-7


def make_inputs(dtype):
    sizes = torch.tensor([0.01, 0.02, 0.05])[:, None, None]
    return ((normal(torch.float32, 3, 20, 130) * sizes).to(dtype),)


def reference(update):
    x = update / (update.norm(dim=(-2, -1), keepdim=True) + EPSILON)
    for _ in range(STEPS):
        gram = x @ x.mT
        x = A * x + (B * gram + C * gram @ gram) @ x
    return x


def tf32(x):
    """Keep ten bits of a float32 fraction."""
    if x.dtype != torch.float32:
        return x
    return ((x.contiguous().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)


def orthogonalize(update, depth=32, mirror=False, fold=False, bug=None):
    dtype, x = update.dtype, widen(update)
    squares = (x * x).sum(-1, keepdim=True).sum(-2, keepdim=True)
    if bug == "one_norm_for_the_batch":
        squares = squares.sum()
    x = spill(x * (squares.sqrt() + EPSILON).reciprocal(), dtype)
    for _ in range(STEPS):
        operand = tf32(x) if bug == "gram_in_tf32" else x
        if bug == "gram_skips_short_tile":
            operand = x[..., : x.shape[-1] // depth * depth]
        gram = spill(blocked_mma(operand, operand.mT, dtype, depth), dtype)
        if mirror:
            gram = gram.tril() + gram.tril(-1).mT
        linear = -4.7705 if bug == "coefficient_digits_swapped" else B
        poly = linear * gram + C * blocked_mma(gram, gram, dtype, depth)
        if fold:
            poly = poly + A * torch.eye(poly.shape[-1], dtype=poly.dtype)
            x = spill(blocked_mma(poly, x, dtype, depth), dtype)
        else:
            x = spill(A * x + blocked_mma(poly, x, dtype, depth), dtype)
    return x.to(dtype)


PROBLEM = Problem(
    name="newton_schulz",
    dtypes=SINGLE + BRAIN,
    make_inputs=make_inputs,
    reference=reference,
    right={
        "fused_epilogues": orthogonalize,
        "lower_triangle_mirrored": partial(orthogonalize, depth=16, mirror=True),
        "identity_in_the_polynomial": partial(orthogonalize, depth=64, fold=True),
    },
    wrong=with_bugs(
        orthogonalize,
        "one_norm_for_the_batch",
        "gram_in_tf32",
        "gram_skips_short_tile",
        "coefficient_digits_swapped",
    ),
    left_out={
        "gram_in_tf32": BRAIN,
        "gram_skips_short_tile": BRAIN,
        "coefficient_digits_swapped": BRAIN,
    },
)
