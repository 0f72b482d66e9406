"""The symmetric contrastive loss of CLIP, which never stores its logits, with both gradients."""

from functools import partial

import torch
import torch.nn.functional as F
from parts import BRAIN, FLOATS, HALVES, Problem, blocks, fast_exp, mma, spill, widen, with_bugs

SCALE = 1 / 0.07
EPSILON = 1e-12


def make_inputs(dtype):
    shared = torch.randn(117, 48)
    return tuple((0.7 * shared + torch.randn(117, 48)).to(dtype) for _ in range(2))


def reference(images, texts):
    logits = SCALE * F.normalize(images, dim=1) @ F.normalize(texts, dim=1).T
    labels = torch.arange(len(logits))
    return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2


def tf32(x):
    """Keep ten bits of a float32 fraction."""
    if x.dtype != torch.float32:
        return x
    return ((x.contiguous().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)


def logit_tiles(images, texts, size, scale_late, bug):
    dtype = images.dtype
    a, b = widen(images), widen(texts)
    a_norm, b_norm = (x.norm(dim=1, keepdim=True).clamp_min(EPSILON) for x in (a, b))
    if not scale_late:
        a, b = a / a_norm, b / b_norm
    if bug == "logits_in_tf32":
        a, b = tf32(a), tf32(b)
    for at in blocks(len(b), size):
        dots = mma(a, b[at].T, dtype)
        yield at, SCALE * (dots / a_norm / b_norm[at].T if scale_late else dots)


class Contrast(torch.autograd.Function):
    @staticmethod
    def forward(ctx, images, texts, size, scale_late, bug):
        peak, total, columns, matches = None, 0, [], []
        for at, logits in logit_tiles(images, texts, size, scale_late, bug):
            columns.append(logits.logsumexp(0))
            matches.append(logits[at].diagonal())
            if bug == "padded_columns_in_row_sums":
                logits = F.pad(logits, (0, size - logits.shape[1]))
            old = logits.amax(1) if peak is None else peak
            peak = torch.maximum(old, logits.amax(1))
            total = total * fast_exp(old - peak) + fast_exp(logits - peak[:, None]).sum(1)
        rows, columns, matches = peak + total.log(), torch.cat(columns), torch.cat(matches)
        ctx.save_for_backward(images, texts, rows, columns)
        ctx.options = size, scale_late, bug
        return (((rows - matches) + (columns - matches)).mean() / 2).to(images.dtype)

    @staticmethod
    def backward(ctx, dloss):
        images, texts, rows, columns = ctx.saved_tensors
        dtype, bug, count = images.dtype, ctx.options[-1], len(images)
        norms = [widen(x).norm(dim=1, keepdim=True) for x in (images, texts)]
        a, b = (
            widen(x) / n.clamp_min(EPSILON) for x, n in zip((images, texts), norms, strict=False)
        )
        if bug == "columns_read_row_statistics":
            columns = rows
        da, db, labels = 0, [], torch.arange(count)
        for at, logits in logit_tiles(images, texts, *ctx.options):
            dlogits = fast_exp(logits - rows[:, None]) + fast_exp(logits - columns[at])
            dlogits = spill(dlogits - 2 * (labels[:, None] == labels[at]), dtype)
            da = da + mma(dlogits, b[at], dtype)
            db.append(mma(dlogits.T, a, dtype))
        factor, grads = widen(dloss) * SCALE / (2 * count), []
        for unit, dunit, norm in zip((a, b), (da, torch.cat(db)), norms, strict=False):
            if bug != "norm_treated_as_constant":
                dunit = dunit - unit * (unit * dunit).sum(1, keepdim=True) * (norm >= EPSILON)
            grads.append((factor * dunit / norm.clamp_min(EPSILON)).to(dtype))
        return *grads, None, None, None


def contrast(images, texts, size=32, scale_late=False, bug=None):
    return Contrast.apply(images, texts, size, scale_late, bug)


PROBLEM = Problem(
    name="info_nce",
    dtypes=FLOATS,
    make_inputs=make_inputs,
    reference=reference,
    right={
        "unit_vectors_in_a_buffer": contrast,
        "norms_in_the_epilogue": partial(contrast, size=64, scale_late=True),
    },
    wrong=with_bugs(
        contrast,
        "logits_in_tf32",
        "padded_columns_in_row_sums",
        "columns_read_row_statistics",
        "norm_treated_as_constant",
    ),
    grad=[0, 1],
    left_out={"logits_in_tf32": HALVES, "padded_columns_in_row_sums": BRAIN},
)
