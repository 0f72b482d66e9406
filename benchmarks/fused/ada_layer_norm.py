"""A diffusion transformer's layer norm, scaled and shifted for each sample, with gradients."""

from functools import partial

import torch
import torch.nn.functional as F
from parts import FLOATS, SINGLE, Problem, blocks, lossy_sum, normal, spill, widen, with_bugs

EPSILON = 1e-6


def make_inputs(dtype):
    x = normal(dtype, 2, 150, 88, std=0.8, mean=0.4)
    return x, normal(dtype, 2, 88, std=0.3), normal(dtype, 2, 88, std=0.3)


def reference(x, scale, shift):
    unit = F.layer_norm(widen(x), x.shape[-1:], eps=EPSILON)
    return (unit * (1 + widen(scale)[:, None]) + widen(shift)[:, None]).to(x.dtype)


def merged_moments(x, lanes):
    """Merge the mean and the squared deviations of one block after another."""
    mean, squares = 0, 0
    for span in blocks(x.shape[-1], lanes):
        piece, share = x[..., span], (span.stop - span.start) / span.stop
        centre = piece.mean(-1, keepdim=True)
        gap = centre - mean
        own = (piece - centre).square().sum(-1, keepdim=True)
        mean, squares = mean + gap * share, squares + own + gap * gap * span.start * share
    return mean, squares


class Modulate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale, shift, lanes, rows, save_unit, bug):
        dtype, width = x.dtype, x.shape[-1]
        mean, squares = merged_moments(widen(x), lanes)
        count = width - 1 if bug == "unbiased_variance" else width
        epsilon = 1e-5 if bug == "default_epsilon" else EPSILON
        inverse = (squares / count + epsilon).rsqrt()
        unit = (widen(x) - mean) * inverse
        if save_unit:
            unit = spill(unit, dtype)
        ctx.save_for_backward(unit.to(dtype) if save_unit else x, scale, mean, inverse)
        ctx.options = rows, save_unit, bug
        return (unit + unit * widen(scale)[:, None] + widen(shift)[:, None]).to(dtype)

    @staticmethod
    def backward(ctx, dy):
        saved, scale, mean, inverse = ctx.saved_tensors
        (rows, save_unit, bug), dtype, dy = ctx.options, saved.dtype, widen(dy)
        unit = widen(saved) if save_unit else (widen(saved) - mean) * inverse
        dunit = dy * (1 + widen(scale)[:, None])
        level = dy if bug == "mean_term_ignores_scale" else dunit
        along = (dunit * unit).mean(-1, keepdim=True)
        dx = (dunit - level.mean(-1, keepdim=True) - unit * along) * inverse

        def over_tokens(terms):
            return sum(terms[:, owned].sum(1) for owned in blocks(terms.shape[1], rows))

        if bug == "dshift_atomics_in_16_bits":
            dshift = lossy_sum(dy.unbind(1), dtype)
        else:
            dshift = over_tokens(dy)
        dscale = over_tokens(dy * unit)
        return dx.to(dtype), dscale.to(dtype), dshift.to(dtype), None, None, None, None


def modulate(x, scale, shift, lanes=128, rows=32, save_unit=False, bug=None):
    return Modulate.apply(x, scale, shift, lanes, rows, save_unit, bug)


PROBLEM = Problem(
    name="ada_layer_norm",
    dtypes=FLOATS,
    make_inputs=make_inputs,
    reference=reference,
    right={
        "two_passes": modulate,
        "welford_and_saved_unit": partial(modulate, lanes=32, rows=8, save_unit=True),
    },
    wrong=with_bugs(
        modulate,
        "unbiased_variance",
        "default_epsilon",
        "mean_term_ignores_scale",
        "dshift_atomics_in_16_bits",
    ),
    grad=[0, 1, 2],
    left_out={"default_epsilon": FLOATS[1:], "dshift_atomics_in_16_bits": SINGLE},
)
