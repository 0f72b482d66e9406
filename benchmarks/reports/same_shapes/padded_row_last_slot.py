"""A delta-rule step sends padded rows, marked -1, to the last slot of the state pool, which is not
reserved. A padded row then reads that slot and overwrites the state of the request that owns it.
"""

import torch

ADDRESS = "https://github.com/sgl-project/sglang/pull/36885"


def reference(q, k, v, pool, slots):
    """Updates the pool in place. A padded row starts from zero and stores nothing."""
    if q.ndim != 2 or not q.shape == k.shape == v.shape or slots.shape != q.shape[:1]:
        raise ValueError("q, k and v are [batch, dim] and slots is [batch]")
    if pool.shape[1:] != (q.shape[1], q.shape[1]):
        raise ValueError("pool is [slots, dim, dim]")
    live = slots[slots >= 0]
    if ((slots < -1) | (slots >= len(pool))).any() or len(live.unique()) < len(live):
        raise ValueError("slots are distinct places in the pool, or -1")
    out = torch.empty_like(v)
    for row, slot in enumerate(slots.tolist()):
        state = pool[slot] if slot >= 0 else pool.new_zeros(pool.shape[1:])
        state += torch.outer(k[row], v[row] - k[row] @ state)
        out[row] = q[row] @ state
    return out


def _step(q, k, v, pool, slots):
    live = slots >= 0
    places = slots[live].long()
    states = torch.zeros(len(q), *pool.shape[1:])
    states[live] = pool[places].float()
    keys = k.float()[:, None]
    states += keys.mT * (v.float()[:, None] - keys @ states)
    pool[places] = states[live].to(pool.dtype)
    return (q.float()[:, None] @ states)[:, 0].to(v.dtype)


def wrong(q, k, v, pool, slots):
    return _step(q, k, v, pool, slots.masked_fill(slots < 0, len(pool) - 1))


def right(q, k, v, pool, slots):
    return _step(q, k, v, pool, slots)


def example():
    rng = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(4, 16, generator=rng) for _ in range(3))
    pool = torch.randn(9, 16, 16, generator=rng)
    slots = torch.tensor([3, 1, 6, 4], dtype=torch.int32)
    return q, k / k.norm(dim=1, keepdim=True), v, pool, slots


def trigger():
    *tensors, slots = example()
    slots[3] = -1
    return *tensors, slots
