"""A persistent kernel adds up each row's partial attention outputs. It clears its accumulator once
per thread block, not once per row. With more rows than blocks (132 here), a block's later rows
include the sums of its earlier ones.
"""

import torch

ADDRESS = "https://github.com/flashinfer-ai/flashinfer/pull/5029"
BLOCKS = 132


def reference(parts, indptr):
    if parts.ndim != 2 or indptr.ndim != 1 or len(indptr) == 0:
        raise ValueError("parts is a matrix and indptr a vector that is not empty")
    counts = indptr.long().diff()
    if indptr[0] != 0 or indptr[-1] != len(parts) or (counts < 0).any():
        raise ValueError("indptr goes from 0 to the number of parts and never falls")
    owner = torch.repeat_interleave(counts)
    return parts.new_zeros(len(counts), parts.shape[1]).index_add(0, owner, parts)


def _grid_stride(parts, indptr, clear_each_row):
    bounds = indptr.tolist()
    rows = len(bounds) - 1
    out = parts.new_empty(rows, parts.shape[1])
    for block in range(min(BLOCKS, rows)):
        total = torch.zeros(parts.shape[1], dtype=torch.float32)
        for row in range(block, rows, BLOCKS):
            if clear_each_row:
                total = torch.zeros_like(total)
            total = total + parts[bounds[row] : bounds[row + 1]].float().sum(0)
            out[row] = total
    return out


def wrong(parts, indptr):
    return _grid_stride(parts, indptr, clear_each_row=False)


def right(parts, indptr):
    return _grid_stride(parts, indptr, clear_each_row=True)


def _inputs(rows):
    rng = torch.Generator().manual_seed(0)
    indptr = torch.zeros(rows + 1, dtype=torch.int32)
    indptr[1:] = torch.randint(1, 6, (rows,), generator=rng).cumsum(0)
    return torch.randn(int(indptr[-1]), 64, generator=rng).half(), indptr


def example():
    return _inputs(16)


def trigger():
    return _inputs(200)
