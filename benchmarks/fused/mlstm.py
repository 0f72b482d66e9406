"""The mLSTM cell of xLSTM in chunks, with its running maximum and its normaliser."""

from functools import partial

import torch
import torch.nn.functional as F
from parts import BRAIN, SINGLE, Problem, blocks, fast_exp, mma, normal, spill, widen, with_bugs

EPSILON = 1e-6


def make_inputs(dtype):
    q, k, v = normal(dtype, 3, 107, 24), normal(dtype, 3, 107, 24), normal(dtype, 3, 107, 32)
    return q, k, v, normal(dtype, 3, 107, mean=-2), normal(dtype, 3, 107, mean=3.5)


def causal(length):
    return torch.ones(length, length, dtype=torch.bool).tril()


def reference(q, k, v, input_gate, forget_gate):
    kept = F.logsigmoid(widen(forget_gate)).cumsum(-1)
    log_d = kept[..., None] - kept[:, None] + widen(input_gate)[:, None]
    log_d = log_d.masked_fill(~causal(q.shape[1]), -torch.inf)
    top = log_d.amax(-1, keepdim=True)
    scores = widen(q) @ widen(k).mT * q.shape[-1] ** -0.5 * (log_d - top).exp()
    norm = torch.maximum(scores.sum(-1, keepdim=True).abs(), (-top).exp())
    return (scores / (norm + EPSILON) @ widen(v)).to(q.dtype)


def chunkwise(q, k, v, input_gate, forget_gate, chunk=16, narrow_operands=True, bug=None):
    dtype, (heads, length, depth) = q.dtype, q.shape
    q, k, v, log_i = widen(q), widen(k), widen(v), widen(input_gate)
    log_f, scale = F.logsigmoid(widen(forget_gate)), depth**-0.5
    operand = dtype if narrow_operands else q.dtype
    memory, keys = q.new_zeros(heads, depth, v.shape[-1]), q.new_zeros(heads, depth, 1)
    peak, outputs = q.new_full((heads, 1, 1), -torch.inf), []
    if bug == "gate_sums_in_16_bits":
        sums = spill(log_f.cumsum(-1), dtype)
    for span in blocks(length, chunk):
        kept = log_f[:, span].cumsum(-1)
        if bug == "gate_sums_in_16_bits":
            kept = sums[:, span] - (sums[:, span.start - 1, None] if span.start else 0)
        log_d = kept[..., None] - kept[:, None] + log_i[:, None, span]
        log_d = log_d.masked_fill(~causal(kept.shape[1]), -torch.inf)
        past = kept[..., None] + peak
        top = torch.maximum(log_d.amax(-1, keepdim=True), past)
        weights, fade = fast_exp(log_d - top), fast_exp(past - top)
        scores = q[:, span] @ k[:, span].mT * scale * weights
        above = mma(scores, v[:, span], operand) + mma(q[:, span], memory, operand) * fade * scale
        below = scores.sum(-1, keepdim=True) + q[:, span] @ keys * fade * scale
        below = below if bug == "normaliser_without_abs" else below.abs()
        below = torch.maximum(below, fast_exp(-top))
        outputs.append(above / (below if bug == "epsilon_left_out" else below + EPSILON))
        # The chunk's last row holds the weights that update the state.
        written, fade, peak = k[:, span].mT * weights[:, -1:], fade[:, -1:], top[:, -1:]
        memory = fade * memory + mma(written, v[:, span], operand)
        keys = keys if bug == "normaliser_state_not_decayed" else fade * keys
        keys = keys + written.sum(-1, keepdim=True)
        if bug == "states_saved_in_bfloat16" and dtype != torch.float64:
            memory = spill(memory, torch.bfloat16)
    return torch.cat(outputs, 1).to(dtype)


PROBLEM = Problem(
    name="mlstm",
    dtypes=SINGLE + BRAIN,
    make_inputs=make_inputs,
    reference=reference,
    right={
        "chunks_of_16": chunkwise,
        "chunks_of_64": partial(chunkwise, chunk=64),
        "wide_operands": partial(chunkwise, chunk=8, narrow_operands=False),
    },
    wrong=with_bugs(
        chunkwise,
        "normaliser_without_abs",
        "normaliser_state_not_decayed",
        "epsilon_left_out",
        "gate_sums_in_16_bits",
        "states_saved_in_bfloat16",
    ),
    left_out={
        "epsilon_left_out": BRAIN,
        "gate_sums_in_16_bits": SINGLE,
        "states_saved_in_bfloat16": BRAIN,
    },
)
