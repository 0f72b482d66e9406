"""Multi-head latent attention for a few new tokens, which are the last ones in the cache.

The reference expands the cache to keys and values. The kernels absorb both expansions into the
query and the output, and attend in the latent space.
"""

from functools import partial

import torch
from parts import HALVES, Problem, blocks, fast_exp, lossy_mma, mma, normal, spill, with_bugs


def make_inputs(dtype):
    q, q_rope = normal(dtype, 4, 3, 48, std=0.6), normal(dtype, 4, 3, 16, std=0.6)
    latent, k_rope = normal(dtype, 259, 56), normal(dtype, 259, 16)
    to_key, to_value = (normal(dtype, 4, 56, width, std=56**-0.5) for width in (48, 32))
    return q, q_rope, latent, k_rope, to_key, to_value


def visible(new, cached):
    return torch.ones(new, cached, dtype=torch.bool).tril(cached - new)


def reference(q, q_rope, latent, k_rope, to_key, to_value):
    query = torch.cat([q, q_rope], -1)
    key = torch.cat([latent @ to_key, k_rope.expand(len(q), -1, -1)], -1)
    logits = query @ key.mT * query.shape[-1] ** -0.5
    logits = logits.masked_fill(~visible(q.shape[1], len(latent)), -torch.inf)
    return torch.softmax(logits, -1) @ (latent @ to_value)


def absorbed(q, q_rope, latent, k_rope, to_key, to_value, page=64, spill_pages=False, bug=None):
    dtype, cached = q.dtype, len(latent)
    width = latent.shape[1] if bug == "scale_from_latent_width" else q.shape[-1]
    logits = mma(mma(q, to_key.mT, dtype), latent.T, dtype) + mma(q_rope, k_rope.T, dtype)
    logits = logits * (width + q_rope.shape[-1]) ** -0.5
    allowed = visible(q.shape[1], cached + (bug == "draft_sees_next_token"))[:, :cached]
    logits = torch.where(allowed, logits, -torch.inf)
    weights = fast_exp(logits - logits.amax(-1, keepdim=True))
    weights = weights / weights.sum(-1, keepdim=True)
    if bug == "context_summed_in_16_bits":
        context = lossy_mma(weights, latent, dtype)
    else:
        stop = cached - cached % page if bug == "partial_page_unread" else cached
        pages = [mma(weights[..., held], latent[held], dtype) for held in blocks(stop, page)]
        context = sum(spill(each, dtype) if spill_pages else each for each in pages)
    return mma(context, to_value, dtype).to(dtype)


PROBLEM = Problem(
    name="latent_attention",
    dtypes=HALVES,
    make_inputs=make_inputs,
    reference=reference,
    right={
        "absorbed": absorbed,
        "pages_through_workspace": partial(absorbed, page=32, spill_pages=True),
    },
    wrong=with_bugs(
        absorbed,
        "scale_from_latent_width",
        "draft_sees_next_token",
        "context_summed_in_16_bits",
        "partial_page_unread",
    ),
)
