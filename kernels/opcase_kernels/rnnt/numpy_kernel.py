"""One item at a time, without its padding, through mutual information's prefix scan."""

import numpy as np

from opcase_kernels.common import Array, numpy_kernel
from opcase_kernels.mutual_information import scan
from opcase_kernels.rnnt.guards import checked_items


@numpy_kernel("rnnt_loss", "loss", deterministic=True)
def rnnt_loss(
    logits: Array,
    targets: Array,
    logit_lengths: Array | None,
    target_lengths: Array | None,
    *,
    blank: int,
    rnnt_type: str,
) -> Array:
    items = checked_items(logits.shape, targets, logit_lengths, target_lengths)
    loss = np.empty(len(items), logits.dtype)
    for b, (frames, labels) in enumerate(items):
        count = len(labels)
        scores = logits[b, :frames, : count + 1]
        scores = scores - scores.max(axis=2, keepdims=True)
        normaliser = np.log(np.exp(scores).sum(axis=2))
        py = (scores[:, :, blank] - normaliser).T
        px = np.full((count, frames + (rnnt_type == "regular")), -np.inf, logits.dtype)
        px[:, :frames] = (scores[:, range(count), labels] - normaliser[:, :count]).T
        if rnnt_type == "constrained":
            px += py[1:]
        p = np.empty((count + 1, frames + 1), logits.dtype)
        scan.forward(px, py, p)
        loss[b] = -p[-1, -1]
    return loss
