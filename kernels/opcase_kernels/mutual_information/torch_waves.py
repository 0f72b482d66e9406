"""Both recursions as dense steps over the whole batch, on the inputs' device.

Shearing the regular lattice by one column a row makes it a modified one: every edge then leads
from one wave (a column) to the next.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad


class Waves:
    """Moves [B, s, t] tensors into [wave, B, s] and back, for the boxes in `rows`."""

    def __init__(self, px: Tensor, py: Tensor, rows: Tensor) -> None:
        (B, S, width), T = px.shape, py.shape[2]
        self.shape, self.shear = (B, S + 1, T + 1), width - T
        s = torch.arange(S + 1, device=px.device)[:, None]
        t = torch.arange(T + 1, device=px.device)
        s0, t0, s1, t1 = rows[:, :, None, None].unbind(1)
        self.box = (s >= s0) & (s <= s1) & (t >= t0) & (t <= t1)
        self.start, self.end = (s == s0) & (t == t0) & self.box, (s == s1) & (t == t1) & self.box
        self.x_inside = (self.box & (s < s1) & (t < t1 + self.shear))[:, :S, :width]
        self.y_inside = (self.box & (t < t1))[:, :, :T]

    def sheared(self, values: Tensor, fill: float) -> Tensor:
        B, rows, columns = self.shape
        waves = values.new_full((columns + self.shear * (rows - 1), B, rows), fill)
        self.upright(waves)[:, : values.shape[1], : values.shape[2]] = values
        return waves

    def upright(self, waves: Tensor) -> Tensor:
        wave, item, row = waves.stride()
        return waves.as_strided(self.shape, (item, row + self.shear * wave, wave))


def forward(px: Tensor, py: Tensor, rows: Tensor, p: Tensor) -> tuple[Tensor, Tensor]:
    """p with its boxes filled, and ans."""
    if _is_tall(px, py):
        p, ans = forward(py.mT, px.mT, _swapped(rows), p.mT)
        return p.mT, ans
    waves = Waves(px, py, rows)
    x = waves.sheared(px.where(waves.x_inside, -math.inf), -math.inf)
    y = waves.sheared(py.where(waves.y_inside, -math.inf), -math.inf)
    # 0 at a box's first point, which no edge enters, and -inf elsewhere: `maximum` merges it in.
    sums = waves.sheared(torch.zeros_like(p).where(waves.start, -math.inf), -math.inf)
    for before, wave, x_edges, y_edges in zip(sums, sums[1:], x, y, strict=False):
        by_x = pad((before + x_edges)[:, :-1], (1, 0), value=-math.inf)
        torch.logaddexp(torch.maximum(wave, by_x), before + y_edges, out=wave)
    p = waves.upright(sums).where(waves.box, p)
    return p, p.where(waves.end, 0).sum((1, 2))


def backward(
    px: Tensor, py: Tensor, rows: Tensor, p: Tensor, ans_grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient at each box's first point (ans_grad for an empty box), and of px and py."""
    if _is_tall(px, py):
        arrived, py_grad, px_grad = backward(py.mT, px.mT, _swapped(rows), p.mT, ans_grad)
        return arrived, px_grad.mT, py_grad.mT
    waves = Waves(px, py, rows)
    width, shift = px.shape[2], 1 - waves.shear
    p = p.clamp(min=-1e30)
    x_weights = (p[:, :-1, :width] + px - p[:, 1:, shift:]).exp().nan_to_num(0, 0)
    y_weights = (p[:, :, :-1] + py - p[:, :, 1:]).exp().nan_to_num(0, 0)
    x, y = waves.sheared(x_weights, 0), waves.sheared(y_weights, 0)
    x_inside, y_inside = waves.sheared(waves.x_inside, False), waves.sheared(waves.y_inside, False)
    grads = waves.sheared(ans_grad[:, None, None].where(waves.end, 0), 0)
    for k in reversed(range(len(grads) - 1)):
        x[k] = (x[k] * pad(grads[k + 1, :, 1:], (0, 1))).where(x_inside[k], 0)
        y[k] = (y[k] * grads[k + 1]).where(y_inside[k], 0)
        grads[k] += x[k] + y[k]
    arrived = waves.upright(grads).where(waves.start, 0).sum((1, 2))
    return (
        arrived.where(waves.box.flatten(1).any(1), ans_grad),
        waves.upright(x)[:, :-1, :width].contiguous(),
        waves.upright(y)[:, :, :-1].contiguous(),
    )


def _is_tall(px: Tensor, py: Tensor) -> bool:
    """A regular lattice is symmetric, and shearing along its long side would waste memory."""
    return px.shape[2] > py.shape[2] and px.shape[1] > py.shape[2]


def _swapped(rows: Tensor) -> Tensor:
    return rows[:, [1, 0, 3, 2]]
