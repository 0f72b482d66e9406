"""The generalised Jensen-Shannon loss between a student's and a teacher's logits.

It is averaged over the unmasked tokens, and only the student gets a gradient.
"""

import math
from functools import partial

import torch
import torch.nn.functional as F
from parts import FLOATS, SINGLE, Problem, blocks, fast_exp, normal, spill, widen, with_bugs

TEACHER_SHARE, TEMPERATURE = 0.48, 1.5


def make_inputs(dtype):
    teacher = 2 * torch.randn(45, 261)
    student = 0.7 * teacher + normal(torch.float32, 45, 261, std=1.5)
    return student.to(dtype), teacher.to(dtype), torch.rand(45) < 0.9


def log_mixture(log_s, log_t, share):
    """Stays finite where both probabilities underflow."""
    return torch.logaddexp(log_s + math.log(1 - share), log_t + math.log(share))


def reference(student, teacher, mask):
    log_s = F.log_softmax(widen(student) / TEMPERATURE, -1)
    log_t = F.log_softmax(widen(teacher) / TEMPERATURE, -1)
    log_mix = log_mixture(log_s, log_t, TEACHER_SHARE)
    from_s, from_t = (
        F.kl_div(log_mix, each, reduction="none", log_target=True).sum(-1)
        for each in (log_s, log_t)
    )
    per_token = TEACHER_SHARE * from_t + (1 - TEACHER_SHARE) * from_s
    return (per_token * mask).sum() / mask.sum().clamp(min=1)


def log_probabilities(logits, size, exp):
    logits = widen(logits) * (1 / TEMPERATURE)
    logits = logits - logits.amax(1, keepdim=True)
    mass = sum(exp(logits[:, v]).sum(1, keepdim=True) for v in blocks(logits.shape[1], size))
    return logits - mass.log()


class Divergence(torch.autograd.Function):
    """The forward launch also writes the gradient, so that backward has only to scale it."""

    @staticmethod
    def forward(ctx, student, teacher, mask, size, exp, narrow_gradient, bug):
        dtype, words = student.dtype, student.shape[1]
        share = 1 - TEACHER_SHARE if bug == "shares_swapped" else TEACHER_SHARE
        log_s, log_t = (log_probabilities(each, size, exp) for each in (student, teacher))
        if bug == "log_probabilities_in_16_bits":
            log_s, log_t = spill(log_s, dtype), spill(log_t, dtype)
        s, t = exp(log_s), exp(log_t)
        log_mix = log_mixture(log_s, log_t, share)
        pull = (1 - share) * s * (log_s - log_mix)
        terms = pull + share * t * (log_t - log_mix)
        weight = mask[:, None].to(s.dtype) / mask.sum().clamp(min=1)
        stop = words - (bug == "loss_skips_last_word")
        loss = sum((terms[:, v].sum(1, keepdim=True) * weight).sum() for v in blocks(stop, size))
        gradient = (pull - s * pull.sum(1, keepdim=True)) / TEMPERATURE
        # The token's weight comes later, or float16 would lose the small entries.
        ctx.save_for_backward(gradient.to(dtype) if narrow_gradient else gradient, weight)
        ctx.dtype = dtype
        return loss

    @staticmethod
    def backward(ctx, dloss):
        gradient, weight = ctx.saved_tensors
        return (widen(gradient) * (weight * dloss)).to(ctx.dtype), *[None] * 6


def divergence(student, teacher, mask, size=128, exp=torch.exp, narrow_gradient=False, bug=None):
    return Divergence.apply(student, teacher, mask, size, exp, narrow_gradient, bug)


PROBLEM = Problem(
    name="jsd_distillation",
    dtypes=FLOATS,
    make_inputs=make_inputs,
    reference=reference,
    right={
        "float32_gradient_buffer": divergence,
        "gradient_over_logits": partial(divergence, size=64, exp=fast_exp, narrow_gradient=True),
    },
    wrong=with_bugs(
        divergence, "shares_swapped", "log_probabilities_in_16_bits", "loss_skips_last_word"
    ),
    grad=[0],
    left_out={"log_probabilities_in_16_bits": SINGLE},
)
