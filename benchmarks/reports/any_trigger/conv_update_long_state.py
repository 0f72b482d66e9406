"""A causal convolution step takes its history from the front of the state. Where the state is
longer than the kernel's width less one, the newest inputs are at the back, and old ones are used.
"""

import torch
import torch.nn.functional as F

ADDRESS = "https://github.com/sgl-project/sglang/pull/38623"


def reference(x, state, weight, bias):
    """The output and the new state."""
    if x.ndim != 3 or state.ndim != 3 or x.shape[:2] != state.shape[:2] or not x.numel():
        raise ValueError("x is [batch, dim, steps] and state is [batch, dim, history]")
    if weight.ndim != 2 or not weight.shape[:1] == bias.shape == x.shape[1:2]:
        raise ValueError("weight is [dim, width] and bias is [dim]")
    if not 2 <= weight.shape[1] <= 4 or state.shape[2] < weight.shape[1] - 1:
        raise ValueError("the width is 2 to 4, and the state holds at least width - 1 inputs")
    joined = torch.cat([state, x], -1)
    out = F.conv1d(joined, weight[:, None], bias, groups=len(weight))
    return F.silu(out[..., -x.shape[2] :]), joined[..., -state.shape[2] :]


def _update(x, state, weight, bias, history):
    steps, width = x.shape[2], weight.shape[1]
    joined = torch.cat([state[..., :history], x], -1).float()
    taps = joined[..., history - width + 1 :].unfold(2, width, 1)
    out = (taps * weight.float()[:, None]).sum(-1) + bias.float()[:, None]
    new_state = state.clone()
    new_state[..., :history] = joined[..., steps:]
    return (out * out.sigmoid()).to(x.dtype), new_state


def wrong(x, state, weight, bias):
    return _update(x, state, weight, bias, history=weight.shape[1] - 1)


def right(x, state, weight, bias):
    return _update(x, state, weight, bias, history=state.shape[2])


def _inputs(history):
    rng = torch.Generator().manual_seed(0)
    shapes = (2, 64, 1), (2, 64, history), (64, 4), (64,)
    return tuple(torch.randn(shape, generator=rng) for shape in shapes)


def example():
    return _inputs(3)


def trigger():
    return _inputs(8)
