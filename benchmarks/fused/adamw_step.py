"""One AdamW step with clipping by the global norm. It returns the parameter and both moments."""

import math
from functools import partial

import torch
from parts import BRAIN, SINGLE, Problem, blocks, lossy_sum, normal, widen, with_bugs

RATE, BETA1, BETA2, EPSILON, DECAY, MAX_NORM, STEP = 3e-3, 0.9, 0.99, 1e-8, 0.1, 1.0, 12


def make_inputs(dtype):
    """The second moment is given by its root, so that any sign is valid."""
    spread = 0.008 * torch.randn(131, 1).exp()
    grad, mean = spread * torch.randn(131, 97), 0.1 * spread * torch.randn(131, 97)
    root = 0.15 * spread * (1 + torch.rand(131, 97))
    return normal(dtype, 131, 97, std=0.02), grad.to(dtype), mean.to(dtype), root.to(dtype)


def reference(param, grad, mean, root):
    dtype, grad = param.dtype, widen(grad)
    grad = grad * (MAX_NORM / (torch.linalg.vector_norm(grad) + 1e-6)).clamp(max=1)
    mean = widen(mean).lerp(grad, 1 - BETA1)
    square = (BETA2 * widen(root).square()).addcmul(grad, grad, value=1 - BETA2)
    below = square.sqrt() / math.sqrt(1 - BETA2**STEP) + EPSILON
    param = (widen(param) * (1 - RATE * DECAY)).addcdiv(
        mean, below, value=-RATE / (1 - BETA1**STEP)
    )
    return param.to(dtype), mean.to(dtype), square.sqrt().to(dtype)


def adamw(param, grad, mean, root, block=1024, fold_constants=False, bug=None):
    dtype = param.dtype
    param, grad, mean, root = (widen(x) for x in (param, grad, mean, root))
    squares = grad.flatten().square()
    if bug == "norm_atomics_in_16_bits":
        total = lossy_sum((squares[at].sum() for at in blocks(len(squares), 32)), dtype)
    else:
        total = torch.stack([squares[at].sum() for at in blocks(len(squares), block)]).sum()
    grad = grad * (MAX_NORM * (total.sqrt() + 1e-6).reciprocal()).clamp(max=1)
    mean = BETA1 * mean + (1 - BETA1) * grad
    root = (BETA2 * root * root + (1 - BETA2) * grad * grad).sqrt()
    step = STEP - 1 if bug == "step_counted_from_zero" else STEP
    first, second = 1 - BETA1**step, math.sqrt(1 - BETA2**step)
    if bug == "epsilon_before_bias_correction":
        update = mean / first / ((root + EPSILON) / second)
    elif fold_constants:
        update = mean * (root + EPSILON * second).reciprocal() * (second / first)
    else:
        update = mean / first / (root / second + EPSILON)
    if bug == "decay_after_update":
        param = (param - RATE * update) * (1 - RATE * DECAY)
    else:
        param = param - RATE * (update + DECAY * param)
    return param.to(dtype), mean.to(dtype), root.to(dtype)


PROBLEM = Problem(
    name="adamw_step",
    dtypes=SINGLE + BRAIN,
    make_inputs=make_inputs,
    reference=reference,
    right={
        "like_apex": adamw,
        "folded_constants": partial(adamw, block=256, fold_constants=True),
    },
    wrong=with_bugs(
        adamw,
        "step_counted_from_zero",
        "epsilon_before_bias_correction",
        "decay_after_update",
        "norm_atomics_in_16_bits",
    ),
    left_out={
        "step_counted_from_zero": BRAIN,
        "epsilon_before_bias_correction": BRAIN,
        "decay_after_update": BRAIN,
        "norm_atomics_in_16_bits": SINGLE,
    },
)
