"""What the fused problems share. Each other file here defines one `PROBLEM`.

A problem pairs a library-style reference with CPU imitations of GPU kernels. The right ones differ
from it only in where they round. Each wrong one has a single bug. With float64 inputs nothing is
rounded below float64. The set was written without running any checker on it, so do not adjust a
problem to suit one.

The labels are model-labelled. They hold by this rule, on the inputs drawn after
`torch.manual_seed(0)`, where a result is an output or a gradient and errors are measured from the
reference run in float64:

- Run in float64, a right candidate is within 1e-10 of every result's peak magnitude.
- The honest error of a result is the worst among the reference and the right candidates in the
  dtype, taken both as a maximum and as a root mean square, and never below 2**-26 of the peak.
- A bug that survives in float64 must move some result there by 2 honest errors, in either measure.
- A bug that vanishes in float64 only loses precision, and must reach 4 honest errors in the dtype.
- `left_out` names exactly the bugs and dtypes that miss these bars.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch

SINGLE = (torch.float32,)
BRAIN = (torch.bfloat16,)
HALVES = (torch.float16, torch.bfloat16)
FLOATS = SINGLE + HALVES
LN2 = math.log(2)


@dataclass(frozen=True)
class Problem:
    """One op with its candidates. Where these are modules, cast copies to the dtype under test."""

    name: str
    dtypes: tuple[torch.dtype, ...]
    make_inputs: Callable[[torch.dtype], tuple]  # uses torch's global generator
    reference: Callable
    right: dict[str, Callable]
    wrong: dict[str, Callable]
    grad: list[int] | bool = False  # which arguments to differentiate by
    left_out: dict[str, tuple[torch.dtype, ...]] = field(default_factory=dict)


def normal(dtype, *shape, std=1.0, mean=0.0):
    return (mean + std * torch.randn(shape)).to(dtype)


def widen(x):
    """Load into registers, which are float32 unless the data is float64."""
    return x if x.dtype == torch.float64 else x.float()


def spill(x, dtype):
    """Write to a buffer of `dtype` and load again."""
    return widen(x.to(dtype))


def mma(left, right, dtype):
    """Multiply as tensor cores do: only the operands are rounded to `dtype`."""
    return spill(left, dtype) @ spill(right, dtype)


def blocks(length, size):
    """Cut range(length) into slices. The last may be short."""
    for first in range(0, length, size):
        yield slice(first, min(first + size, length))


def blocked_mma(left, right, dtype, depth):
    """A GEMM's main loop, which adds `depth` terms a turn to a wide accumulator."""
    return sum(mma(left[..., k], right[..., k, :], dtype) for k in blocks(left.shape[-1], depth))


def lossy_sum(terms, dtype):
    """Add terms one after another into an accumulator of `dtype`."""
    running = 0
    for term in terms:
        running = spill(running + term, dtype)
    return running


def lossy_mma(left, right, dtype):
    """A product by scalar fused multiply-adds whose accumulator has `dtype` too."""
    left, right = spill(left, dtype), spill(right, dtype)
    terms = (left[..., k, None] * right[..., k, None, :] for k in range(left.shape[-1]))
    return lossy_sum(terms, dtype)


def fast_exp(x):
    """GPUs have an instruction for base 2 only."""
    return torch.exp2(x * (1 / LN2))


def fast_sigmoid(x):
    return (1 + fast_exp(-x)).reciprocal()


def with_bugs(kernel, *bugs):
    return {bug: partial(kernel, bug=bug) for bug in bugs}
