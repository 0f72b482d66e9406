"""The clipped GRPO loss of each token with its KL penalty, and the gradient of the logits."""

from functools import partial

import torch
import torch.nn.functional as F
from parts import BRAIN, SINGLE, Problem, blocks, fast_exp, normal, spill, widen, with_bugs

TEMPERATURE, LOW, HIGH, BETA = 0.9, 0.8, 1.28, 0.04


def make_inputs(dtype):
    logits = normal(dtype, 4, 19, 523, std=2)
    logs = (logits.float() / TEMPERATURE).log_softmax(-1)
    tokens = torch.multinomial(logs.exp().flatten(0, 1), 1).reshape(4, 19)
    chosen = logs.gather(-1, tokens[..., None])[..., 0]
    old, anchor = ((chosen + std * torch.randn(4, 19)).to(dtype) for std in (0.2, 0.3))
    advantages = torch.tensor([1.3, -0.9, 0.4, -0.8]).to(dtype)
    mask = torch.arange(19) < torch.tensor([19, 11, 16, 14])[:, None]
    return logits, tokens, old, anchor, advantages, mask


def reference(logits, tokens, old, anchor, advantages, mask):
    logs = (widen(logits) / TEMPERATURE).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    ratio, gap = (logs - widen(old)).exp(), widen(anchor) - logs
    advantages = widen(advantages)[:, None]
    gain = torch.minimum(ratio * advantages, ratio.clamp(LOW, HIGH) * advantages)
    return (BETA * (gap.exp() - gap - 1) - gain).masked_fill(~mask, 0).to(logits.dtype)


class Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, tokens, old, anchor, advantages, mask, block, in_place, bug):
        dtype, z = logits.dtype, widen(logits) * (1 / TEMPERATURE)
        top, total = z.new_full((1,), -torch.inf), 0
        for span in blocks(z.shape[-1], block):
            higher = torch.maximum(top, z[..., span].amax(-1, keepdim=True))
            added = fast_exp(z[..., span] - higher).sum(-1, keepdim=True)
            top, total = higher, total * fast_exp(top - higher) + added
        rest = total.log()
        if bug == "lse_in_16_bits":
            rest = spill(top + rest, dtype) - top
        logs = (z.gather(-1, tokens[..., None]) - top - rest)[..., 0]
        ratio, gap = fast_exp(logs - widen(old)), widen(anchor) - logs
        advantages = widen(advantages)[:, None]
        clipped = ratio.clamp(LOW, 2 - LOW if bug == "symmetric_clip" else HIGH)
        free, held = ratio * advantages, clipped * advantages
        loss = BETA * (fast_exp(gap) - gap - 1) - torch.minimum(free, held)
        flows = ratio == clipped if bug == "no_gradient_outside_clip_range" else free <= held
        pull = -gap if bug == "penalty_gradient_of_k2" else 1 - fast_exp(gap)
        slope = (BETA * pull - torch.where(flows, free, 0)).masked_fill(~mask, 0)
        ctx.save_for_backward(logits, tokens, top, rest, slope)
        # Some kernels write the gradient in the forward pass, and only scale it later.
        ctx.ready = gradient(logits, tokens, top, rest, slope) if in_place else None
        return loss.masked_fill(~mask, 0).to(dtype)

    @staticmethod
    def backward(ctx, dloss):
        logits, tokens, top, rest, slope = ctx.saved_tensors
        if ctx.ready is None:
            dlogits = gradient(logits, tokens, top, rest, slope * widen(dloss))
        else:
            dlogits = ctx.ready * dloss[..., None]
        return dlogits, *[None] * 8


def gradient(logits, tokens, top, rest, slope):
    p = fast_exp(widen(logits) * (1 / TEMPERATURE) - top - rest)
    hit = F.one_hot(tokens, logits.shape[-1])
    return ((hit - p) * (slope[..., None] / TEMPERATURE)).to(logits.dtype)


def grpo(logits, tokens, old, anchor, advantages, mask, block=128, in_place=False, bug=None):
    return Loss.apply(logits, tokens, old, anchor, advantages, mask, block, in_place, bug)


PROBLEM = Problem(
    name="grpo_loss",
    dtypes=SINGLE + BRAIN,
    make_inputs=make_inputs,
    reference=reference,
    right={
        "online_softmax": grpo,
        "whole_row": partial(grpo, block=1024),
        "gradient_in_forward_pass": partial(grpo, block=64, in_place=True),
    },
    wrong=with_bugs(
        grpo,
        "symmetric_clip",
        "no_gradient_outside_clip_range",
        "penalty_gradient_of_k2",
        "lse_in_16_bits",
    ),
    grad=[0],
    left_out={"lse_in_16_bits": SINGLE},
)
