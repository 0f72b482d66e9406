"""A 3x3 convolution with a bias and a ReLU, by Winograd's F(2x2, 3x3) or an implicit GEMM."""

import torch
import torch.nn.functional as F
from parts import SINGLE, Problem, blocked_mma, lossy_mma, mma, normal, widen

INPUTS, OUTPUTS = 100, 12
DATA = [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]]
FILTER = [[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]]
INVERSE = [[1, 1, 1, 0], [0, 1, -1, -1]]


def make_inputs(dtype):
    return (normal(dtype, 2, INPUTS, 9, 11),)


def tf32(x):
    """Keep ten bits of a float32 fraction."""
    if x.dtype != torch.float32:
        return x
    return ((x.contiguous().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)


def transform(matrix, tiles):
    matrix = torch.tensor(matrix, dtype=tiles.dtype)
    return matrix @ tiles @ matrix.T


class Layer(torch.nn.Module):
    def __init__(self, bug=None):
        super().__init__()
        seeded = torch.Generator().manual_seed(7)
        weight = torch.randn(OUTPUTS, INPUTS, 3, 3, generator=seeded) * (2 / 9 / INPUTS) ** 0.5
        self.weight = torch.nn.Parameter(weight)
        self.bias = torch.nn.Parameter(0.1 * torch.randn(OUTPUTS, generator=seeded))
        self.bug = bug


class Reference(Layer):
    def forward(self, x):
        return F.relu(F.conv2d(x, self.weight, self.bias, padding=1))


class ImplicitGemm(Layer):
    def forward(self, x):
        height, width = x.shape[2:]
        padded, total = F.pad(x, (1, 1, 1, 1)).permute(0, 2, 3, 1), 0
        for i in range(3):
            for j in range(3):
                window = padded[:, i : i + height, j : j + width]
                total = total + mma(window, self.weight[:, :, i, j].T, x.dtype)
        return (total + widen(self.bias)).clamp_min(0).permute(0, 3, 1, 2).to(x.dtype)


class Winograd(Layer):
    def forward(self, x):
        dtype, bug, (batch, channels, height, width) = x.dtype, self.bug, x.shape
        padded = F.pad(widen(x), (1, 1 + width % 2, 1, 1 + height % 2))
        if bug == "right_halo_reads_next_row":
            padded[:, :, 1:height, width + 1] = widen(x)[:, :, 1:, 0]
        data = transform(DATA, padded.unfold(2, 4, 2).unfold(3, 4, 2))
        down, across = data.shape[2:4]
        data = data.permute(4, 5, 0, 2, 3, 1).reshape(4, 4, -1, channels)
        filters = transform(FILTER, widen(self.weight)).permute(2, 3, 1, 0)
        if bug == "products_in_tf32":
            data, filters = tf32(data), tf32(filters)
        if bug == "channels_cut_to_multiple_of_8":
            data, filters = data[..., : channels // 8 * 8], filters[:, :, : channels // 8 * 8]
        if bug == "accumulator_in_16_bits":
            sums = lossy_mma(data, filters, dtype)
        else:
            sums = blocked_mma(data, filters, dtype, 32)
        sums, bias = sums.permute(2, 3, 0, 1), widen(self.bias)[:, None, None]
        if bug == "bias_before_inverse_transform":
            y = transform(INVERSE, sums + bias)
        else:
            y = transform(INVERSE, sums) + bias
        y = y.reshape(batch, down, across, -1, 2, 2).permute(0, 3, 1, 4, 2, 5)
        y = y.reshape(batch, -1, 2 * down, 2 * across)[:, :, :height, :width]
        return y.clamp_min(0).to(dtype)


BUGS = (
    "right_halo_reads_next_row",
    "products_in_tf32",
    "channels_cut_to_multiple_of_8",
    "accumulator_in_16_bits",
    "bias_before_inverse_transform",
)

PROBLEM = Problem(
    name="winograd",
    dtypes=(*SINGLE, torch.float16),
    make_inputs=make_inputs,
    reference=Reference(),
    right={"winograd_tiles": Winograd(), "implicit_gemm": ImplicitGemm()},
    wrong={bug: Winograd(bug) for bug in BUGS},
    left_out={"products_in_tf32": (torch.float16,), "accumulator_in_16_bits": SINGLE},
)
