"""Dynamic rotary embedding stretches its frequencies for positions past the trained length, and
fails to record that it did. A later call with short positions keeps the stretched frequencies.
"""

import torch

ADDRESS = "https://github.com/huggingface/transformers/pull/46624"

DIM, TRAINED, LIMIT = 32, 64, 1024
BASE, FACTOR = 10000.0, 2.0


def reference(x, positions):
    if x.ndim != 2 or not len(x) or x.shape[1] != DIM or positions.shape != x.shape[:1]:
        raise ValueError(f"x is [tokens, {DIM}] and not empty, and positions is [tokens]")
    if ((positions < 0) | (positions >= LIMIT)).any():
        raise ValueError(f"a position is 0 to {LIMIT - 1}")
    excess = max(int(positions.max()) + 1 - TRAINED, 0) / TRAINED
    base = BASE * (1 + FACTOR * excess) ** (DIM / (DIM - 2))
    steps = torch.arange(0, DIM, 2, dtype=torch.promote_types(x.dtype, torch.float32))
    angles = positions[:, None] / base ** (steps / DIM)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    a, b = x.chunk(2, 1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], 1)


def _frequencies(length):
    base = BASE * (FACTOR * length / TRAINED - FACTOR + 1) ** (DIM / (DIM - 2))
    return torch.tensor([base ** (-step / DIM) for step in range(0, DIM, 2)])


class _Rotary:
    def __init__(self, record_length):
        self.record_length = record_length
        self.length, self.frequencies = TRAINED, _frequencies(TRAINED)

    def __call__(self, x, positions):
        length = max(int(positions.max()) + 1, TRAINED)
        if length != self.length:
            self.frequencies = _frequencies(length)
            if self.record_length:
                self.length = length
        angles = (positions.float()[:, None] * self.frequencies).repeat(1, 2)
        a, b = x.float().chunk(2, 1)
        return (x.float() * angles.cos() + torch.cat([-b, a], 1) * angles.sin()).to(x.dtype)


wrong = _Rotary(record_length=False)
right = _Rotary(record_length=True)


def example():
    rng = torch.Generator().manual_seed(0)
    return torch.randn(16, DIM, generator=rng).half(), torch.arange(112, 128)


def trigger():
    return example()[0], torch.arange(16)
