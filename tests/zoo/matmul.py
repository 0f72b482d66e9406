"""A tiled matrix product, and its bugs."""

import numpy as np

import opcase

TILE = 16


def tiled(bug):
    def matmul(a, b, c, *, is_trans_a, is_trans_b, alpha, beta):
        dtype = a.dtype
        wide = np.float64 if dtype == np.float64 else np.float32
        a = (a.swapaxes(-1, -2) if is_trans_a else a).astype(wide)
        b = (b.swapaxes(-1, -2) if is_trans_b else b).astype(wide)
        depth = a.shape[-1]
        if bug == "tail" and depth > TILE:
            depth -= depth % TILE
        total = a[..., :0] @ b[..., :0, :]
        for start in range(0, depth, TILE):
            total += a[..., start : start + TILE] @ b[..., start : start + TILE, :]
            if bug == "accumulator":
                total = total.astype(dtype).astype(wide)
        total *= alpha
        if c is not None and beta != 0:
            total += beta * c.astype(wide)
        return total.astype(dtype)

    return np.errstate(all="ignore")(matmul)


opcase.kernel("matmul", "sound_matmul")(tiled(None))
opcase.kernel("matmul", "matmul_drops_last_tile")(tiled("tail"))
opcase.kernel("matmul", "matmul_narrow_accumulator")(tiled("accumulator"))

EXPECTED = {
    "matmul_drops_last_tile": ("matmul", "values", "d: "),
    "matmul_narrow_accumulator": ("matmul", "values", "d: "),
}
