"""Weighted sums of table rows over ragged bags, with gradients for the table and the weights."""

from functools import partial

import torch
import torch.nn.functional as F
from parts import FLOATS, SINGLE, Problem, blocks, normal, spill, widen, with_bugs

PADDING = 3


def make_inputs(dtype):
    lengths = torch.randint(1, 24, (48,))
    lengths[5], lengths[17] = 0, 65
    offsets = F.pad(lengths.cumsum(0), (1, 0))
    count = int(offsets[-1])
    indices = (torch.rand(count) ** 4 * 90).long()  # a few rows are hot
    weights = normal(dtype, count, std=0.3, mean=1)
    return normal(dtype, 90, 20, std=0.3), weights, indices, offsets


def reference(table, weights, indices, offsets):
    pooled = F.embedding_bag(
        indices,
        widen(table),
        offsets,
        mode="sum",
        per_sample_weights=widen(weights),
        include_last_offset=True,
        padding_idx=PADDING,
    )
    return pooled.to(table.dtype)


def ranks(keys):
    """Count the earlier entries that have each entry's key."""
    ordered, order = keys.sort(stable=True)
    places = torch.arange(len(keys)) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(places).scatter(0, order, places)


def segment_sum(terms, keys, count, lanes):
    """Each lane adds every `lanes`-th term of a segment, and then the lanes are added."""
    slots = keys * lanes + ranks(keys) % lanes
    partials = terms.new_zeros(count * lanes, terms.shape[1]).index_add(0, slots, terms)
    return partials.reshape(count, lanes, -1).sum(1)


class Bags(torch.autograd.Function):
    @staticmethod
    def forward(ctx, table, weights, indices, offsets, lanes, bug):
        places = torch.arange(len(indices))
        bags = torch.searchsorted(offsets[1:].contiguous(), places, right=True)
        live = (indices != PADDING) & (bags < len(offsets) - 1)
        bags = bags.clamp_max(len(offsets) - 2)
        ctx.save_for_backward(table, weights, indices, bags, live)
        ctx.lanes, ctx.bug = lanes, bug
        if bug == "bags_cut_at_64":
            live = live & (places - offsets[bags] < 64)
        terms = widen(table)[indices] * widen(weights)[:, None]
        return segment_sum(terms[live], bags[live], len(offsets) - 1, lanes).to(table.dtype)

    @staticmethod
    def backward(ctx, dy):
        table, weights, indices, bags, live = ctx.saved_tensors
        dtype, bug, incoming = table.dtype, ctx.bug, widen(dy)[bags]
        products = incoming * widen(table)[indices]
        dweights = sum(products[:, at].sum(1) for at in blocks(table.shape[1], 4 * ctx.lanes))
        dweights = torch.where(live, dweights, 0)
        if bug == "padding_row_gets_gradient":
            live = torch.ones_like(live)
        terms, rows = (incoming * widen(weights)[:, None])[live], indices[live].long()
        if bug == "dtable_atomics_in_16_bits":
            dtable, turns = terms.new_zeros(table.shape), ranks(rows)
            for turn in turns.unique():
                now = turns == turn
                dtable[rows[now]] = spill(dtable[rows[now]] + spill(terms[now], dtype), dtype)
        else:
            dtable = segment_sum(terms, rows, len(table), ctx.lanes)
        return dtable.to(dtype), dweights.to(dtype), None, None, None, None


def pool(table, weights, indices, offsets, lanes=1, bug=None):
    return Bags.apply(table, weights, indices, offsets, lanes, bug)


PROBLEM = Problem(
    name="embedding_bag",
    dtypes=FLOATS,
    make_inputs=make_inputs,
    reference=reference,
    right={"one_thread_a_segment": pool, "eight_lanes_a_segment": partial(pool, lanes=8)},
    wrong=with_bugs(
        pool, "bags_cut_at_64", "padding_row_gets_gradient", "dtable_atomics_in_16_bits"
    ),
    grad=[0, 1],
    left_out={"dtable_atomics_in_16_bits": SINGLE},
)
