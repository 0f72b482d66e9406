"""The backward pass of a causal convolution hands the final state's gradient to the last tokens.
It clamps their start at 0, so in a chunk shorter than the state each token gets the wrong slot.
"""

import torch
import torch.nn.functional as F

ADDRESS = "https://github.com/fla-org/flash-linear-attention/issues/1140"


def reference(grad_out, weight, grad_state):
    """The gradient of the input. The state holds the last width - 1 tokens."""
    if grad_out.ndim != 3 or weight.ndim != 2 or 0 in grad_out.shape:
        raise ValueError("grad_out is [batch, dim, tokens], not empty; weight is [dim, width]")
    batch, dim, _ = grad_out.shape
    kept = weight.shape[1] - 1
    if len(weight) != dim or kept < 1 or grad_state.shape != (batch, dim, kept):
        raise ValueError("the width is 2 or more and grad_state is [batch, dim, width - 1]")
    padded = F.conv_transpose1d(grad_out, weight[:, None], groups=dim)
    return (padded + F.pad(grad_state, (grad_out.shape[2], 0)))[..., kept:].contiguous()


def _backward(grad_out, weight, grad_state, clamp_start):
    tokens, kept = grad_out.shape[2], weight.shape[1] - 1
    grad = torch.zeros(grad_out.shape)
    for lag in range(min(kept + 1, tokens)):
        grad[..., : tokens - lag] += grad_out[..., lag:].float() * weight[:, kept - lag, None]
    first = max(0, tokens - kept)
    start = first if clamp_start else tokens - kept
    grad[..., first:] += grad_state[..., first - start : tokens - start].float()
    return grad.to(grad_out.dtype)


def wrong(grad_out, weight, grad_state):
    return _backward(grad_out, weight, grad_state, clamp_start=True)


def right(grad_out, weight, grad_state):
    return _backward(grad_out, weight, grad_state, clamp_start=False)


def example():
    rng = torch.Generator().manual_seed(0)
    return tuple(torch.randn(s, generator=rng) for s in [(2, 16, 64), (16, 4), (2, 16, 3)])


def trigger():
    grad_out, weight, grad_state = example()
    return grad_out[..., :2].contiguous(), weight, grad_state
