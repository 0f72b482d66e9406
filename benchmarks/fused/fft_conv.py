"""Hyena's gated long convolution, with each FFT done as two small matrix products."""

import math
from functools import partial

import torch
from parts import BRAIN, SINGLE, Problem, mma, normal, spill, widen, with_bugs

LENGTH = 250


def make_inputs(dtype):
    fade = torch.exp(-torch.arange(LENGTH) / torch.linspace(10, 45, 6)[:, None])
    taps = (0.25 * torch.randn(6, LENGTH) * fade).to(dtype)
    return normal(dtype, 2, 6, LENGTH), taps, normal(dtype, 6), normal(dtype, 2, 6, LENGTH)


def reference(u, taps, skip, gate):
    size = 2 * LENGTH
    spectrum = torch.fft.rfft(widen(u), size) * torch.fft.rfft(widen(taps), size)
    y = torch.fft.irfft(spectrum, size)[..., :LENGTH] + widen(u) * widen(skip)[:, None]
    return (y * widen(gate)).to(u.dtype)


def roots(rows, columns, order, dtype):
    """A table of roots of unity as real and imaginary parts, worked out on the host."""
    turns = torch.outer(torch.arange(rows), torch.arange(columns)) % order
    angles = turns.double() * (-2 * math.pi / order)
    return spill(angles.cos(), dtype), spill(angles.sin(), dtype)


def times(a, b, product=torch.mul):
    return product(a[0], b[0]) - product(a[1], b[1]), product(a[0], b[1]) + product(a[1], b[0])


def tf32(x):
    """Cut float32 to 11 significant bits."""
    if x.dtype != torch.float32:
        return x
    fraction, exponent = torch.frexp(x)
    return torch.ldexp((fraction * 2048).trunc() / 2048, exponent)


def four_step(x, rows, operand, bug):
    size, wide = x[0].shape[-1], x[0].dtype
    columns = size // rows

    def product(left, right):
        if bug == "products_in_tf32":
            left, right = tf32(left), tf32(right)
        return mma(left, right, operand)

    x = [part.unflatten(-1, (rows, columns)) for part in x]
    x = times(roots(rows, rows, rows, wide), x, product)
    narrow = bug == "twiddles_in_float16" and wide == torch.float32
    x = times(x, roots(rows, columns, size, torch.float16 if narrow else wide))
    x = times(x, roots(columns, columns, columns, wide), product)
    return [part.mT.flatten(-2) for part in x]


def fft_conv(u, taps, skip, gate, rows=16, narrow_operands=True, bug=None):
    dtype, u, taps = u.dtype, widen(u), widen(taps)
    size = 256 if bug == "wraps_around" else 512
    operand = dtype if narrow_operands else u.dtype
    if bug == "filter_cut_at_128_taps":
        taps = taps[:, :128]
    padded = torch.nn.functional.pad(u, (0, size - LENGTH))
    # The filter's spectrum is prepared outside the kernel.
    response = torch.fft.fft(taps, size) / size
    spectrum = four_step((padded, torch.zeros_like(padded)), rows, operand, bug)
    real, imaginary = times(spectrum, (response.real, response.imag))
    y = four_step((real, -imaginary), rows, operand, bug)[0][..., :LENGTH]
    direct = u * widen(skip)[:, None]
    if bug == "skip_not_gated":
        return (y * widen(gate) + direct).to(dtype)
    return ((y + direct) * widen(gate)).to(dtype)


PROBLEM = Problem(
    name="fft_conv",
    dtypes=SINGLE + BRAIN,
    make_inputs=make_inputs,
    reference=reference,
    right={
        "factors_16_by_32": fft_conv,
        "factors_64_by_8": partial(fft_conv, rows=64),
        "wide_operands": partial(fft_conv, rows=32, narrow_operands=False),
    },
    wrong=with_bugs(
        fft_conv,
        "wraps_around",
        "filter_cut_at_128_taps",
        "skip_not_gated",
        "products_in_tf32",
        "twiddles_in_float16",
    ),
    left_out={"products_in_tf32": BRAIN, "twiddles_in_float16": BRAIN},
)
