import triton
import triton.language as tl

import opcase


@triton.jit
def normalise(x, weight, y, cols, eps, BLOCK: tl.constexpr):
    col = tl.arange(0, BLOCK)
    inside = col < cols
    at = tl.program_id(0) * cols + col
    row = tl.load(x + at, mask=inside, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row) / cols + eps)
    gain = tl.load(weight + col, mask=inside, other=0.0).to(tl.float32)
    tl.store(y + at, (row * scale * gain).to(y.dtype.element_ty), mask=inside)


# Taking `out` makes it write into the runner's buffers, which are poisoned and guarded.
@opcase.kernel("scaled_norm", backend="triton", framework="torch", strides=False)
def scaled_norm(x, weight, *, eps, out):
    rows, cols = x.shape
    normalise[(rows,)](x, weight, out[0], cols, eps, BLOCK=triton.next_power_of_2(cols))
