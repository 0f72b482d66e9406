"""OpenBLAS's cblas_sgemm as a kernel of matmul, with no C of our own."""

import ctypes as c

import numpy as np

import opcase

ROW_MAJOR, AS_STORED, TRANSPOSED = 101, 111, 112
MATRIX = [c.c_void_p, c.c_int]  # its address, and the length of its rows

sgemm = c.CDLL("libopenblas.so.0").cblas_sgemm
sgemm.argtypes = [*[c.c_int] * 6, c.c_float, *MATRIX, *MATRIX, c.c_float, *MATRIX]
sgemm.restype = None


def matrix(array):
    return array.ctypes.data, max(array.shape[1], 1)


@opcase.kernel("matmul", backend="openblas", dtypes=["float32"], strides=False)
def matmul(a, b, addend, *, is_trans_a, is_trans_b, alpha, beta, out):
    (d,) = out
    if addend is None:
        beta = 0
    else:
        d[...] = addend
    *batch, M, N = d.shape
    K = a.shape[-2] if is_trans_a else a.shape[-1]
    how = [TRANSPOSED if flag else AS_STORED for flag in (is_trans_a, is_trans_b)]
    a, b = (np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b))
    for at in np.ndindex(*batch):
        sgemm(ROW_MAJOR, *how, M, N, K, alpha, *matrix(a[at]), *matrix(b[at]), beta, *matrix(d[at]))
