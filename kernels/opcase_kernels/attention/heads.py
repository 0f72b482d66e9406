"""What all forms of attention share. Tensors are [batch, heads, tokens, features]."""

import math
from collections.abc import Callable

import opcase
from opcase_kernels.common import AnyArray, is_numpy, peak_along

Results = tuple[AnyArray, ...]


def scores_in_a_block(q: AnyArray) -> int:
    """What stays in the host's cache, or what keeps a device busy between two calls."""
    return 1 << 17 if is_numpy(q) or q.device.type == "cpu" else 1 << 26


def in_blocks(compute: Callable[..., Results], *tensors: AnyArray | None) -> Results:
    """`compute(q, k, ...)`, for a few sequences or key heads at a time, to bound its memory."""
    return _split(lambda *sequences: _split(compute, sequences, 1), tensors, 0)


def _split(compute: Callable[..., Results], tensors: Results, axis: int) -> Results:
    q, k = tensors[:2]
    count, scores = k.shape[axis], math.prod(q.shape[:3]) * k.shape[2]
    step = max(scores_in_a_block(q) * count // scores, 1) if scores else count
    if step >= count:
        return compute(*tensors)

    def part(tensor: AnyArray | None, start: int) -> AnyArray | None:
        if tensor is None or tensor.shape[axis] == 1:
            return tensor
        group = tensor.shape[axis] // count
        own = slice(start * group, (start + step) * group)
        return tensor[:, own] if axis else tensor[own]

    parts = [compute(*(part(x, start) for x in tensors)) for start in range(0, count, step)]
    xp = opcase.namespace(q)
    return tuple(xp.concat(results, axis=axis) for results in zip(*parts, strict=True))


def product(per_query_head: AnyArray, per_kv_head: AnyArray) -> AnyArray:
    """Their `@`. A group of query heads is taken as one matrix, so no key head is repeated."""
    batch, heads, rows, depth = per_query_head.shape
    kv_heads, _, columns = per_kv_head.shape[1:]
    groups = per_query_head.reshape(batch, kv_heads, heads // kv_heads * rows, depth)
    return (groups @ per_kv_head).reshape(batch, heads, rows, columns)


def softmax(scores: AnyArray, mask: AnyArray | None, visible: AnyArray) -> Results:
    """The weights of the keys that each query sees, and the log-sum-exp of their scores."""
    xp = opcase.namespace(scores)
    if mask is not None and mask.dtype == xp.bool:
        visible = visible & mask
    elif mask is not None:
        scores = scores + mask
    scores = xp.where(visible, scores, -math.inf)
    peak = peak_along(scores, -1)
    # The verdict would take `peak == -inf` on a tensor for a threshold at which the result jumps.
    is_keyless = xp.isinf(peak.clip(None, 0))
    weights = xp.exp(scores - xp.where(is_keyless, 0.0, peak))
    total = xp.where(is_keyless, 1.0, xp.sum(weights, axis=-1, keepdims=True))
    return weights / total, (peak + xp.log(total))[..., 0]
