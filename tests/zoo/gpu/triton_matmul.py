"""A Triton matrix product. tl.dot rounds float32 operands to TF32 unless it is told not to."""

import triton
import triton.language as tl

import opcase

TILE = 32


@triton.jit
def product(a, b, d, m, n, k, PRECISION: tl.constexpr, TILE: tl.constexpr):
    rows = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    cols = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, TILE):
        across, down = start + tl.arange(0, TILE)[None, :], start + tl.arange(0, TILE)[:, None]
        left = tl.load(a + rows * k + across, (rows < m) & (across < k), 0.0)
        right = tl.load(b + down * n + cols, (down < k) & (cols < n), 0.0)
        total = tl.dot(left, right, total, input_precision=PRECISION)
    tl.store(d + rows * n + cols, total.to(d.dtype.element_ty), (rows < m) & (cols < n))


def register(backend, used, declared=None):
    @opcase.kernel("matmul", backend, framework="torch", strides=False, precision=declared)
    def matmul(a, b, c, *, out):
        (m, k), n = a.shape, b.shape[1]
        product[triton.cdiv(m, TILE), triton.cdiv(n, TILE)](a, b, out[0], m, n, k, used, TILE)


register("ieee", "ieee")
register("tf32", "tf32", declared="tf32")
register("tf32_undeclared", "tf32")
