"""What every default check costs at model size, beside one float64 run and `assert_close`.

    python benchmarks/on_a_device.py [--device cuda] [--shrink N] [ROW...]

The peer calls the kernel, runs the reference once in float64 on the same device, and compares. Both
are warm, in one process. `--shrink` divides every size of 1,024 or more, and the number of heads.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F

import opcase

TARGETS = {"small norm": 15, "wrong product": 25}
USUAL_TARGET = 10


def plain_norm(x, gain):
    wide = x if x.dtype == torch.float64 else x.float()
    return (wide / (wide.square().mean(-1, keepdim=True) + 1e-6).sqrt()).to(x.dtype) * gain


def library_norm(x, gain):
    return F.rms_norm(x, gain.shape, gain, 1e-6)


def plain_attention(q, k, v):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    is_past = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()
    return torch.where(is_past, q @ k.mT * q.shape[3] ** -0.5, -torch.inf).softmax(-1) @ v


def library_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def plain_mlp(x, w_gate, w_up, w_down):
    return F.silu(x @ w_gate) * (x @ w_up) @ w_down


def fused_mlp(x, w_gate, w_up, w_down):
    gate, up = (x @ w_gate).float(), (x @ w_up).float()
    return (gate * gate.sigmoid() * up).to(x.dtype) @ w_down


def plain_loss(scores, words):
    return F.nll_loss(scores.log_softmax(1), words)


def wide_loss(scores, words):
    return F.cross_entropy(scores.float(), words).to(scores.dtype)


def short_product(a, b):
    return a[:, 8:] @ b[8:]


NORM, HEADS, SQUARE = [(8192, 4096), (4096,)], [(1, 32, 2048, 128)] * 3, [(4096, 4096)] * 2
MLP = [(2048, 4096), (4096, 14336), (4096, 14336), (14336, 4096)]
# The kernel, the reference, and the shapes of the floats.
CALLS = {
    "small norm": (library_norm, plain_norm, [(16, 512), (512,)]),
    "norm": (library_norm, plain_norm, NORM),
    "norm, with gradients": (library_norm, plain_norm, NORM),
    "product": (torch.mm, torch.mm, SQUARE),
    "wrong product": (short_product, torch.mm, SQUARE),
    "attention": (library_attention, plain_attention, HEADS),
    "attention, with gradients": (library_attention, plain_attention, HEADS),
    "MLP": (fused_mlp, plain_mlp, MLP),
    "cross entropy, with gradients": (wide_loss, plain_loss, [(2048, 128256)]),
}
GROUPED = {"q": HEADS[0], "k": (1, 8, 2048, 128), "v": (1, 8, 2048, 128)}
# The op, the peer's kernel and reference, the inputs, and the rest of the file.
CASES = {
    "case of rms_norm": (
        "rms_norm",
        library_norm,
        plain_norm,
        {"x": NORM[0], "weight": NORM[1]},
        "",
    ),
    "case of matmul": ("matmul", torch.mm, torch.mm, {"a": MLP[0], "b": MLP[1]}, ""),
    "case of attention": (
        *("attention", library_attention, plain_attention, GROUPED),
        'param { name: "is_causal" bools: true }',
    ),
}


def shrunk(shape, factor):
    is_large = [dim >= 1024 or (len(shape) == 4 and axis == 1) for axis, dim in enumerate(shape)]
    return [
        max(dim // factor, 1) if large else dim for dim, large in zip(shape, is_large, strict=True)
    ]


def inputs_of(name, shapes, options):
    torch.manual_seed(0)
    inputs = [torch.randn(shrunk(s, options.shrink), device=options.device) for s in shapes]
    inputs = [(x / 50 if at and name == "MLP" else x).bfloat16() for at, x in enumerate(inputs)]
    if name.startswith("cross entropy"):
        inputs.append(torch.randint_like(inputs[0][:, 0], inputs[0].shape[1], dtype=torch.int64))
    return inputs


def by_hand(kernel, reference, inputs, grad):
    def results(function, dtype):
        given = [
            x.to(dtype).detach().requires_grad_(grad) if x.is_floating_point() else x
            for x in inputs
        ]
        y = function(*given)
        if grad:
            y.backward(torch.ones_like(y))
        return [y.detach().double(), *(x.grad.double() for x in given if x.requires_grad)]

    got, expected = results(kernel, torch.bfloat16), results(reference, torch.float64)
    torch.testing.assert_close(got, expected, rtol=1, atol=1e4)


def cost(work, device):
    """The best time of three, and on CUDA the peak memory."""
    module, times = torch.get_device_module(device), []
    is_cuda = device.startswith("cuda")
    for _ in range(3):
        module.synchronize()
        if is_cuda:
            module.reset_peak_memory_stats()
        started = time.perf_counter()
        work()
        module.synchronize()
        times.append(time.perf_counter() - started)
    return min(times), module.max_memory_allocated() if is_cuda else None


def call_row(name, options):
    kernel, reference, shapes = CALLS[name]
    inputs, grad = inputs_of(name, shapes, options), name.endswith("gradients")

    def ours():
        is_right = True
        try:
            opcase.assert_agrees(kernel, reference, *inputs, grad=grad)
        except AssertionError:
            is_right = False
        assert is_right != name.startswith("wrong"), f"{name} got the wrong verdict"

    return ours, lambda: by_hand(kernel, reference, inputs, grad)


def case_row(name, options, folder):
    """Both sides draw their inputs each time, as a test does."""
    op, kernel, reference, shapes, rest = CASES[name]
    dims = {each: shrunk(shape, options.shrink) for each, shape in shapes.items()}
    tensors = (
        f'input {{ id: "{each}" dtype: DTYPE_BFLOAT16 shape {{ dims: {dims[each]} }} }}'
        for each in dims
    )
    (folder / "case.prototxt").write_text("\n".join([f'op_name: "{op}"', *tensors, rest]))
    (folder / "pyproject.toml").write_text(f'[tool.opcase]\ndevice = "{options.device}"')

    def ours():
        (case,) = opcase.load(folder / "case.prototxt")
        verdict = case.run("torch")
        assert verdict.status == "passed", verdict.message

    return ours, lambda: by_hand(
        kernel, reference, inputs_of(name, shapes.values(), options), False
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("rows", nargs="*", default=[*CALLS, *CASES])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--shrink", type=int, default=4)
    options = parser.parse_args()
    print("| Work | opcase | The peer | Ratio | Target | Peak memory |\n|---|--:|--:|--:|--:|--:|")
    for name in options.rows:
        with tempfile.TemporaryDirectory() as folder:
            works = (
                call_row(name, options) if name in CALLS else case_row(name, options, Path(folder))
            )
            (ours, our_peak), (theirs, their_peak) = (cost(each, options.device) for each in works)
        target = TARGETS.get(name, USUAL_TARGET) if name in CALLS else "2 s on a GPU"
        memory = f"{our_peak / their_peak:.1f} times" if our_peak else ""
        times = f"{ours:.3g} s | {theirs:.3g} s"
        print(f"| {name} | {times} | {ours / theirs:.1f} | {target} | {memory} |", flush=True)


if __name__ == "__main__":
    main()
