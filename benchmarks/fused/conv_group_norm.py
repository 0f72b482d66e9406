"""A diffusion U-Net's block as a module: a 3 by 3 convolution, a group norm and SiLU."""

import torch
import torch.nn.functional as F
from parts import (
    FLOATS,
    SINGLE,
    Problem,
    blocked_mma,
    fast_sigmoid,
    lossy_mma,
    normal,
    spill,
    widen,
)
from torch import nn

INPUTS, OUTPUTS, GROUPS = 24, 16, 8


def make_inputs(dtype):
    return (normal(dtype, 2, INPUTS, 7, 9),)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        # A private generator gives all candidates equal weights and leaves the global one alone.
        source = torch.Generator().manual_seed(7)

        def parameter(*shape, std, mean=0.0):
            return nn.Parameter(mean + std * torch.randn(shape, generator=source))

        self.filters = parameter(OUTPUTS, INPUTS, 3, 3, std=(9 * INPUTS) ** -0.5)
        self.bias = parameter(OUTPUTS, std=0.2)
        self.gain = parameter(OUTPUTS, std=0.1, mean=1.0)
        self.shift = parameter(OUTPUTS, std=0.1)

    def forward(self, x):
        y = F.conv2d(x, self.filters, self.bias, padding=1)
        return F.silu(F.group_norm(y, GROUPS, self.gain, self.shift))


class ImplicitGemmBlock(Block):
    """The convolution is a GEMM over patches, and the norm is a scale and a shift a channel."""

    def __init__(self, depth=32, statistics_in_epilogue=False, bug=None):
        super().__init__()
        self.depth, self.statistics_in_epilogue, self.bug = depth, statistics_in_epilogue, bug

    def convolve(self, x):
        patches, filters = F.unfold(widen(x), 3, padding=1), self.filters.flatten(1)
        if self.bug == "conv_accumulates_in_16_bits":
            return lossy_mma(filters, patches, x.dtype)
        return blocked_mma(filters, patches, x.dtype, self.depth)

    def statistics(self, y):
        if self.bug == "statistics_miss_last_pixel":
            y = y[..., :-1]
        grouped = y.reshape(len(y), GROUPS, -1)
        mean = grouped.mean(-1, keepdim=True)
        if self.statistics_in_epilogue:
            # An epilogue sees each value once, so it can only add up values and squares.
            variance = (grouped.square().mean(-1, keepdim=True) - mean.square()).clamp(min=0)
        elif self.bug == "variance_about_zero":
            variance = grouped.square().mean(-1, keepdim=True)
        else:
            variance = (grouped - mean).square().mean(-1, keepdim=True)
        return (each.repeat_interleave(OUTPUTS // GROUPS, 1) for each in (mean, variance))

    def forward(self, x):
        acc = self.convolve(x) + widen(self.bias)[:, None]
        y = spill(acc, x.dtype)
        mean, variance = self.statistics(acc if self.statistics_in_epilogue else y)
        scale = widen(self.gain)[:, None] * (variance + 1e-5).rsqrt()
        z = y * scale + (widen(self.shift)[:, None] - mean * scale)
        return (z * fast_sigmoid(z)).to(x.dtype).unflatten(-1, x.shape[2:])


BUGS = "conv_accumulates_in_16_bits", "statistics_miss_last_pixel", "variance_about_zero"

PROBLEM = Problem(
    name="conv_group_norm",
    dtypes=FLOATS,
    make_inputs=make_inputs,
    reference=Block(),
    right={
        "two_pass_statistics": ImplicitGemmBlock(),
        "statistics_in_epilogue": ImplicitGemmBlock(depth=64, statistics_in_epilogue=True),
    },
    wrong={bug: ImplicitGemmBlock(bug=bug) for bug in BUGS},
    left_out={"conv_accumulates_in_16_bits": SINGLE},
)
