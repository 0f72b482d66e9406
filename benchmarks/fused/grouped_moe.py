"""A module of squared-ReLU experts with given routing, run as two grouped GEMMs."""

import torch
import torch.nn.functional as F
from parts import HALVES, Problem, blocked_mma, blocks, lossy_mma, normal, spill, widen

EXPERTS, WIDTH, HIDDEN, CHOSEN = 4, 40, 720, 2


def make_inputs(dtype):
    # Loads are uneven, and the last expert gets no tokens.
    logits = torch.randn(61, EXPERTS) + torch.tensor([0.8, 0, -0.5, -20])
    shares, routes = logits.softmax(-1).topk(CHOSEN)
    return normal(dtype, 61, WIDTH), routes, shares.to(dtype)


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        seeded = torch.Generator().manual_seed(11)

        def draw(*shape, std):
            return torch.nn.Parameter(std * torch.randn(shape, generator=seeded))

        self.up = draw(EXPERTS, HIDDEN, WIDTH, std=WIDTH**-0.5)
        self.down = draw(EXPERTS, WIDTH, HIDDEN, std=HIDDEN**-0.5)
        self.bias = draw(EXPERTS, WIDTH, std=0.03)

    def forward(self, x, routes, shares):
        y = torch.zeros_like(x)
        for expert in range(EXPERTS):
            tokens, slots = torch.where(routes == expert)
            hidden = F.linear(x[tokens], self.up[expert]).relu().square()
            out = F.linear(hidden, self.down[expert], self.bias[expert])
            y = y.index_add(0, tokens, out * shares[tokens, slots, None])
        return y


class GroupedExperts(Experts):
    def __init__(self, rows=64, depth=32, wide_buffer=False, bug=None):
        super().__init__()
        self.rows, self.depth, self.wide_buffer, self.bug = rows, depth, wide_buffer, bug

    def forward(self, x, routes, shares):
        dtype, bug = x.dtype, self.bug
        routes, shares = routes.flatten(), widen(shares).reshape(-1, 1)
        groups = routes.argsort(stable=True).split(routes.bincount(minlength=EXPERTS).tolist())
        buffer = shares.new_zeros(len(routes), WIDTH)
        for expert, group in enumerate(groups):
            if bug == "tokens_past_capacity_dropped":
                group = group[: int(1.5 * len(routes) / EXPERTS)]
            for tile in blocks(len(group), self.rows):
                slots = group[tile]
                hidden = blocked_mma(x[slots // CHOSEN], self.up[expert].T, dtype, self.depth)
                share, bias = shares[slots], widen(self.bias[expert])
                if bug == "share_applied_before_activation":
                    hidden = hidden * share
                hidden = hidden.relu().square()
                if bug == "down_accumulator_in_16_bits":
                    out = lossy_mma(hidden, self.down[expert].T, dtype)
                else:
                    out = blocked_mma(hidden, self.down[expert].T, dtype, self.depth)
                if bug == "share_applied_before_activation":
                    out = out + bias * share
                elif bug == "bias_not_weighted":
                    out = out * share + bias
                else:
                    out = (out + bias) * share
                buffer[slots] = out if self.wide_buffer else spill(out, dtype)
        return buffer.reshape(len(x), CHOSEN, WIDTH).sum(1).to(dtype)


BUGS = (
    "tokens_past_capacity_dropped",
    "share_applied_before_activation",
    "bias_not_weighted",
    "down_accumulator_in_16_bits",
)

PROBLEM = Problem(
    name="grouped_moe",
    dtypes=HALVES,
    make_inputs=make_inputs,
    reference=Experts(),
    right={
        "narrow_buffer": GroupedExperts(),
        "wide_buffer": GroupedExperts(rows=16, depth=64, wide_buffer=True),
    },
    wrong={bug: GroupedExperts(bug=bug) for bug in BUGS},
)
