"""A chunked scan gives the final state of each sequence in a packed batch. For a sequence that
begins inside a chunk, it decays the initial state from the start of the chunk instead of from the
start of the sequence.
"""

from itertools import pairwise

import torch

ADDRESS = "https://github.com/vllm-project/vllm/pull/23279"
CHUNK = 16


def reference(x, log_decay, initial, cu_seqlens):
    bounds = cu_seqlens.tolist()
    if x.ndim != 2 or log_decay.shape != x.shape[:1] or (log_decay > 0).any():
        raise ValueError("each token has a row of x and a log-decay of at most 0")
    if initial.shape != (len(bounds) - 1, x.shape[1]):
        raise ValueError("each sequence has one initial state")
    if bounds[0] != 0 or bounds[-1] != len(x) or bounds != sorted(bounds):
        raise ValueError("cu_seqlens goes from 0 to the number of tokens and never falls")
    final = initial.clone()
    for sequence, (begin, end) in enumerate(pairwise(bounds)):
        state = initial[sequence]
        for t in range(begin, end):
            state = state * log_decay[t].exp() + x[t]
        final[sequence] = state
    return final


def _pass_states(x, log_decay, initial, cu_seqlens, from_sequence_start):
    final = torch.empty_like(initial)
    for sequence, (begin, end) in enumerate(pairwise(cu_seqlens.tolist())):
        state = initial[sequence].float()
        while begin < end:
            chunk = begin - begin % CHUNK
            stop = min(chunk + CHUNK, end)
            gates = log_decay[chunk:stop].float()
            # remaining[i] is the sum of the gates from i on.
            remaining = torch.cat([gates.flip(0).cumsum(0).flip(0), gates.new_zeros(1)])
            carried = remaining[begin - chunk if from_sequence_start else 0].exp()
            state = carried * state + remaining[begin - chunk + 1 :].exp() @ x[begin:stop].float()
            begin = stop
        final[sequence] = state
    return final


def wrong(x, log_decay, initial, cu_seqlens):
    return _pass_states(x, log_decay, initial, cu_seqlens, from_sequence_start=False)


def right(x, log_decay, initial, cu_seqlens):
    return _pass_states(x, log_decay, initial, cu_seqlens, from_sequence_start=True)


def example():
    rng = torch.Generator().manual_seed(0)
    x, log_decay = torch.randn(96, 8, generator=rng), -0.1 * torch.rand(96, generator=rng)
    initial = torch.randn(3, 8, generator=rng)
    return x, log_decay, initial, torch.tensor([0, 32, 48, 96], dtype=torch.int32)


def trigger():
    return *example()[:3], torch.tensor([0, 27, 53, 96], dtype=torch.int32)
