"""Softmax and cross-entropy kernels with one bug each."""

import numpy as np
from planting import register, wide


def probabilities(bug, x, axis):
    x = wide(x)
    if bug == "softmax_no_max_shift":
        peak = 0
    elif bug == "softmax_global_max":
        peak = x.max(initial=-np.inf)
    else:
        length = x.shape[axis]
        seen = length - length % 32 if bug == "softmax_max_skips_tail" and length > 32 else length
        start = {"softmax_max_from_zero": 0, "softmax_max_from_sentinel": -1e9}.get(bug, -np.inf)
        peak = x.take(range(seen), axis).max(axis, keepdims=True, initial=start)
    with np.errstate(all="ignore"):
        e = np.exp(x - peak)
        if bug == "softmax_half_accumulator":
            return e / np.cumsum(e, axis, np.float16).take([-1], axis)
        summed = e.take(range(min(e.shape[axis], 1024)), axis) if bug == "softmax_one_block" else e
        return e / summed.sum(axis, keepdims=True)


def softmax(bug, x, *, axis):
    return probabilities(bug, x, axis).astype(x.dtype)


def softmax_backward(bug, y, dy, *, axis):
    p, g = wide(y), wide(dy)
    mean = p * g if bug == "softmax_diagonal_jacobian" else (p * g).sum(axis, keepdims=True)
    return (p * (g - mean)).astype(y.dtype)


def row_factors(bug, logits, target, weight, reduction, ignore_index):
    live = target != ignore_index
    labels = np.where(live, target, 0)
    factors = (live * (1 if weight is None else weight[labels])).astype(wide(logits).dtype)
    if reduction == "mean":
        factors /= len(target) if bug == "loss_mean_counts_ignored" else factors.sum()
    return labels, factors


def cross_entropy(bug, logits, target, weight, *, reduction, ignore_index):
    labels, factors = row_factors(bug, logits, target, weight, reduction, ignore_index)
    x, picked = wide(logits), (np.arange(len(labels)), labels)
    with np.errstate(all="ignore"):
        if bug == "loss_log_of_softmax":
            loss = -np.log(probabilities(bug, x, 1)[picked])
        else:
            peak = x.max(1)
            loss = peak + np.log(np.exp(x - peak[:, None]).sum(1)) - x[picked]
        loss = np.where(factors == 0, 0, loss * factors)
    return np.asarray(loss if reduction == "none" else loss.sum(), logits.dtype)


def cross_entropy_backward(bug, logits, target, weight, dloss, *, reduction, ignore_index):
    labels, factors = row_factors(bug, logits, target, weight, reduction, ignore_index)
    gradient = probabilities(bug, logits, 1)
    gradient[np.arange(len(labels)), labels] -= 1
    if bug != "loss_ignores_incoming_gradient":
        factors = factors * wide(dloss)
    return (gradient * factors[:, None]).astype(logits.dtype)


register("sound_softmax", softmax, softmax_backward, cross_entropy)
# A factor of zero does not stop a NaN in an ignored row.
register("sound_softmax", cross_entropy_backward, nan_safe=False)
register("softmax_no_max_shift", softmax)
register("softmax_max_from_zero", softmax)
register("softmax_max_from_sentinel", softmax)
register("softmax_max_skips_tail", softmax)
register("softmax_global_max", softmax)
register("softmax_one_block", softmax)
register("softmax_half_accumulator", softmax)
register("softmax_diagonal_jacobian", softmax_backward)
register("loss_mean_counts_ignored", cross_entropy)
register("loss_log_of_softmax", cross_entropy)
register("loss_ignores_incoming_gradient", cross_entropy_backward)

EXPECTED = {
    "softmax_no_max_shift": ("softmax", "values", "all NaN"),
    "softmax_max_from_zero": ("softmax", "values", "all NaN"),
    "softmax_max_from_sentinel": ("softmax", "values", "all NaN"),
    "softmax_max_skips_tail": ("softmax", "values", "NaN"),
    "softmax_global_max": ("softmax", "values", "all NaN"),
    "softmax_one_block": ("softmax", "values", "elements are wrong"),
    "softmax_half_accumulator": ("softmax", "values", "float16 accuracy"),
    "softmax_diagonal_jacobian": ("softmax_backward", "values", "dx: "),
    "loss_mean_counts_ignored": ("cross_entropy", "values", "loss: "),
    "loss_log_of_softmax": ("cross_entropy", "values", "got inf"),
    "loss_ignores_incoming_gradient": ("cross_entropy_backward", "values", "scaled by"),
}
