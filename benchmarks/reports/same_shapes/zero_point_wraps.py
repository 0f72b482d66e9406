"""A 4-bit linear layer repacks each zero point less one, and its kernel adds the one back. A zero
point of 0, which a group with no negative weights has, wraps around and is read as 16.
"""

import torch

ADDRESS = "https://github.com/ModelCloud/GPTQModel/pull/2351"

GROUPS, GROUP_SIZE, OUT = 4, 16, 24


class _Linear(torch.nn.Module):
    def __init__(self):
        super().__init__()
        rng = torch.Generator().manual_seed(0)
        weight = torch.randn(GROUPS, GROUP_SIZE, OUT, generator=rng) / 8
        low, high = weight.aminmax(dim=1, keepdim=True)
        scales = (high - low) / 15
        zeros = (-low / scales).round().clamp(0, 15)
        self.register_buffer("codes", ((weight / scales).round() + zeros).clamp(0, 15).int())
        self.register_buffer("zeros", zeros.int())
        self.register_buffer("scales", scales.half())


class _Reference(_Linear):
    def forward(self, x):
        if x.ndim != 2 or x.shape[1] != GROUPS * GROUP_SIZE:
            raise ValueError(f"x is [tokens, {GROUPS * GROUP_SIZE}]")
        if any(((t < 0) | (t > 15)).any() for t in (self.codes, self.zeros)):
            raise ValueError("codes and zero points are 0 to 15")
        return x @ ((self.codes - self.zeros) * self.scales.to(x.dtype)).flatten(0, 1)


class _Kernel(_Linear):
    def __init__(self, stored_offset):
        super().__init__()
        self.stored_offset = stored_offset

    def forward(self, x):
        stored = (self.zeros - self.stored_offset) & 15
        levels = (self.codes - (stored + self.stored_offset)).float()
        groups = x.float().unflatten(1, (GROUPS, GROUP_SIZE)).transpose(0, 1)
        return (groups @ levels * self.scales.float()).sum(0).to(x.dtype)


reference = _Reference()
wrong = _Kernel(stored_offset=1)
right = _Kernel(stored_offset=0)


def example():
    rng = torch.Generator().manual_seed(1)
    return (torch.randn(6, GROUPS * GROUP_SIZE, generator=rng).half(),)


def trigger():
    """Also sets one zero point to 0 in the three modules."""
    for module in (reference, wrong, right):
        module.zeros[2, 0, 7] = 0
    return example()
