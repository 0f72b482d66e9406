"""AlphaFold's outgoing triangle multiplication, as a module of three launches."""

import torch
import torch.nn.functional as F
from parts import BRAIN, SINGLE, Problem, blocked_mma, fast_sigmoid, normal, spill, widen

WIDTH, HIDDEN, EPSILON = 24, 16, 1e-5


def make_inputs(dtype):
    present = torch.ones(35, dtype=torch.bool)
    present[[6, 20]] = False
    return normal(dtype, 35, 35, WIDTH), present[:, None] & present


class Triangle(torch.nn.Module):
    def __init__(self):
        super().__init__()
        seeded = torch.Generator().manual_seed(23)

        def draw(*shape, std, mean=0.0):
            return torch.nn.Parameter(mean + std * torch.randn(shape, generator=seeded))

        self.in_gain, self.in_bias = draw(WIDTH, std=0.1, mean=1), draw(WIDTH, std=0.1)
        self.mid_gain, self.mid_bias = draw(HIDDEN, std=0.1, mean=1), draw(HIDDEN, std=0.1)
        self.edges = draw(2 * HIDDEN, WIDTH, std=WIDTH**-0.5)
        self.edge_gates = draw(2 * HIDDEN, WIDTH, std=WIDTH**-0.5)
        self.out = draw(WIDTH, HIDDEN, std=HIDDEN**-0.5)
        self.out_gate = draw(WIDTH, WIDTH, std=WIDTH**-0.5)

    def forward(self, pairs, mask):
        z = F.layer_norm(pairs, (WIDTH,), self.in_gain, self.in_bias, EPSILON)
        edges = F.linear(z, self.edges) * F.linear(z, self.edge_gates).sigmoid() * mask[..., None]
        mixed = torch.einsum("ikc,jkc->ijc", *edges.chunk(2, -1))
        mixed = F.layer_norm(mixed, (HIDDEN,), self.mid_gain, self.mid_bias, EPSILON)
        return F.linear(mixed, self.out) * F.linear(z, self.out_gate).sigmoid()


def norm(x, gain, bias):
    centred = x - x.mean(-1, keepdim=True)
    inverse = (centred.square().mean(-1, keepdim=True) + EPSILON).rsqrt()
    return centred * inverse * widen(gain) + widen(bias)


def tf32(x):
    """Round float32 to 11 significant bits."""
    if x.dtype != torch.float32:
        return x
    fraction, exponent = torch.frexp(x)
    return torch.ldexp((fraction * 2048).round() / 2048, exponent)


class FusedTriangle(Triangle):
    def __init__(self, depth=16, wide_buffers=False, bug=None):
        super().__init__()
        self.depth, self.wide_buffers, self.bug = depth, wide_buffers, bug

    def forward(self, pairs, mask):
        dtype, bug = pairs.dtype, self.bug

        def project(x, weight):
            return blocked_mma(x, weight.T, dtype, self.depth)

        def store(x):
            return x if self.wide_buffers else spill(x, dtype)

        z = norm(widen(pairs), self.in_gain, self.in_bias)
        gates = project(z, self.edge_gates)
        if bug == "mask_inside_sigmoid":
            gates = fast_sigmoid(gates * mask[..., None])
        else:
            gates = fast_sigmoid(gates) * mask[..., None]
        left, right = (project(z, self.edges) * gates).permute(2, 0, 1).chunk(2)
        if bug == "contraction_in_tf32":
            left, right = tf32(left), tf32(right)
        if bug == "contraction_drops_short_tile":
            whole = len(pairs) // self.depth * self.depth
            left, right = left[..., :whole], right[..., :whole]
        mixed = store(blocked_mma(left, right.mT, dtype, self.depth)).permute(1, 2, 0)
        mixed = norm(mixed, self.mid_gain, self.mid_bias)
        gate = project(pairs if bug == "gate_reads_raw_input" else z, self.out_gate)
        return (project(mixed, self.out) * store(fast_sigmoid(gate))).to(dtype)


BUGS = (
    "mask_inside_sigmoid",
    "contraction_drops_short_tile",
    "gate_reads_raw_input",
    "contraction_in_tf32",
)

PROBLEM = Problem(
    name="triangle_update",
    dtypes=SINGLE + BRAIN,
    make_inputs=make_inputs,
    reference=Triangle(),
    right={
        "narrow_buffers": FusedTriangle(),
        "wide_buffers": FusedTriangle(depth=32, wide_buffers=True),
    },
    wrong={bug: FusedTriangle(bug=bug) for bug in BUGS},
    left_out={"contraction_in_tf32": BRAIN},
)
