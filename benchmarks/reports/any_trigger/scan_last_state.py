"""A selective scan whose B does not vary with time leaves B out of the state and folds it into C.
The output is right, but with such a B the last state is returned without that factor.
"""

import torch

ADDRESS = "https://github.com/state-spaces/mamba/pull/371"


def reference(u, delta, a, b, c):
    """The output and the last state."""
    if u.ndim != 3 or u.shape != delta.shape or not u.numel():
        raise ValueError("u and delta are [batch, dim, steps]")
    batch, dim, steps = u.shape
    if a.ndim != 2 or len(a) != dim or c.shape != (batch, a.shape[1], steps):
        raise ValueError("a is [dim, state] and c is [batch, state, steps]")
    if b.shape not in (a.shape, c.shape):
        raise ValueError("b has the shape of a or of c")
    if not (a <= 0).all() or not (delta >= 0).all():
        raise ValueError("a is at most 0 and delta is at least 0")
    state = u.new_zeros(batch, *a.shape)
    out = []
    for t in range(steps):
        b_now = b if b.ndim == 2 else b[:, None, :, t]
        step = delta[:, :, t, None]
        state = (step * a).exp() * state + step * b_now * u[:, :, t, None]
        out.append(torch.einsum("bdn,bn->bd", state, c[:, :, t]))
    return torch.stack(out, -1), state


def _scan(u, delta, a, b, c, restore_b):
    dtype = u.dtype
    u, delta, a, b, c = (x.float() for x in (u, delta, a, b, c))
    fixed = b.ndim == 2
    state = torch.zeros(len(u), *a.shape)
    out = torch.empty(u.shape)
    for t in range(u.shape[2]):
        drive, read = (delta[..., t] * u[..., t])[..., None], c[:, None, :, t]
        if fixed:
            read = read * b
        else:
            drive = drive * b[:, None, :, t]
        state = state * (delta[..., t, None] * a).exp() + drive
        out[..., t] = (state * read).sum(-1)
    if fixed and restore_b:
        state = state * b
    return out.to(dtype), state.to(dtype)


def wrong(u, delta, a, b, c):
    return _scan(u, delta, a, b, c, restore_b=False)


def right(u, delta, a, b, c):
    return _scan(u, delta, a, b, c, restore_b=True)


def example():
    rng = torch.Generator().manual_seed(0)
    u, delta = torch.randn(2, 4, 32, generator=rng), torch.rand(2, 4, 32, generator=rng) / 2
    b, c = (torch.randn(2, 8, 32, generator=rng) for _ in range(2))
    return u, delta, -torch.rand(4, 8, generator=rng) / 2, b, c


def trigger():
    u, delta, a, _, c = example()
    return u, delta, a, torch.randn(4, 8, generator=torch.Generator().manual_seed(1)), c
