"""A Jensen-Shannon loss mixes two distributions as probabilities and then takes the logarithm.
Where both give a token a probability that underflows, the logarithm is -inf and the loss is NaN.
"""

import math

import torch

ADDRESS = "https://github.com/linkedin/Liger-Kernel/issues/769"


def reference(student, teacher, beta):
    """The loss of each token, from logits."""
    if student.ndim != 2 or student.shape != teacher.shape or not student.numel():
        raise ValueError("both sets of logits are [tokens, vocabulary]")
    if not 0 < beta < 1 or not (student.isfinite().all() and teacher.isfinite().all()):
        raise ValueError("beta is between 0 and 1, and the logits are finite")
    s, t = student.log_softmax(-1), teacher.log_softmax(-1)
    mixture = torch.stack([s + math.log1p(-beta), t + math.log(beta)]).logsumexp(0)
    return ((1 - beta) * s.exp() * (s - mixture) + beta * t.exp() * (t - mixture)).sum(-1)


def _jsd(student, teacher, beta, in_logs):
    lowest = torch.finfo(torch.float32).min
    s, t = (x.float().log_softmax(-1).clamp(min=lowest) for x in (student, teacher))
    if in_logs:
        mixture = torch.logaddexp(s + math.log1p(-beta), t + math.log(beta))
    else:
        mixture = ((1 - beta) * s.exp() + beta * t.exp()).log()
    from_student, from_teacher = ((x.exp() * (x - mixture)).sum(-1) for x in (s, t))
    return ((1 - beta) * from_student + beta * from_teacher).to(student.dtype)


def wrong(student, teacher, beta):
    return _jsd(student, teacher, beta, in_logs=False)


def right(student, teacher, beta):
    return _jsd(student, teacher, beta, in_logs=True)


def example():
    rng = torch.Generator().manual_seed(0)
    return torch.randn(8, 128, generator=rng), torch.randn(8, 128, generator=rng), 0.5


def trigger():
    student, teacher, beta = example()
    return student * 30, teacher * 30, beta
