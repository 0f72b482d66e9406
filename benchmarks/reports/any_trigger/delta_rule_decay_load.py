"""A gated delta rule pads the key dimension to a power of two and loads the log-decay unmasked.
Where the dimension needs padding and large numbers follow the decay in memory, their exponential
is infinite, and its product with the zero padding of the state gives NaN.
"""

import torch
import torch.nn.functional as F

ADDRESS = "https://github.com/fla-org/flash-linear-attention/pull/1135"


def reference(q, k, v, g, beta):
    if q.ndim != 4 or not q.shape == k.shape == g.shape or not q.numel():
        raise ValueError("q, k and g are [batch, steps, heads, key_dim]")
    if v.ndim != 4 or not v.shape[:3] == beta.shape == q.shape[:3]:
        raise ValueError("v is [batch, steps, heads, value_dim] and beta is [batch, steps, heads]")
    if not (g <= 0).all() or not ((beta >= 0) & (beta <= 1)).all():
        raise ValueError("g is at most 0 and beta is between 0 and 1")
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    state = q.new_zeros(len(q), q.shape[2], q.shape[3], v.shape[3])
    out = []
    for t in range(q.shape[1]):
        state = state * g[:, t].exp()[..., None]
        error = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + torch.einsum("bhk,bhv->bhkv", k[:, t], beta[:, t, :, None] * error)
        out.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state))
    return torch.stack(out, 1)


def _load_unmasked(g, width):
    g = g.contiguous()
    size = g.untyped_storage().nbytes() // g.element_size() - g.storage_offset()
    memory = F.pad(g.as_strided((size,), (1,)), (0, width))
    offsets = torch.arange(0, g.numel(), g.shape[3])[:, None] + torch.arange(width)
    return memory[offsets].view(*g.shape[:3], width)


def _recur(q, k, v, g, beta, mask_decay):
    batch, steps, heads, dim = q.shape
    width = 1 << (dim - 1).bit_length()
    q, k = (F.pad(x.float(), (0, width - dim))[..., None] for x in (q, k))
    q, k = (x / ((x * x).sum(-2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    g = F.pad(g, (0, width - dim)) if mask_decay else _load_unmasked(g, width)
    state = torch.zeros(batch, heads, width, v.shape[3])
    out = torch.empty(v.shape)
    for t in range(steps):
        state *= g[:, t, :, :, None].float().exp()
        update = (v[:, t].float() - (state * k[:, t]).sum(2)) * beta[:, t, :, None].float()
        state += k[:, t] * update[:, :, None]
        out[:, t] = (state * q[:, t]).sum(2)
    return out.to(v.dtype)


def wrong(q, k, v, g, beta):
    return _recur(q, k, v, g, beta, mask_decay=False)


def right(q, k, v, g, beta):
    return _recur(q, k, v, g, beta, mask_decay=True)


def example():
    rng = torch.Generator().manual_seed(0)
    q, k, v, g = (torch.randn(2, 16, 2, 60, generator=rng) for _ in range(4))
    return q, k, v, F.logsigmoid(g), torch.randn(2, 16, 2, generator=rng).sigmoid()


def trigger():
    q, k, v, g, beta = example()
    pool = torch.cat([g.flatten(), torch.full((64,), 1000.0)])
    return q, k, v, pool[: g.numel()].view(g.shape), beta
