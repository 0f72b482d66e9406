"""Signatures and references of attention as inference servers store it."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.attention import windows
from opcase_kernels.common import FLOATS, AnyArray, Array

_HEADS = {"H": 4, "D": 8, "Hkv": lambda H: H // 2 if H > 0 and H % 2 == 0 else 1, "Dv": lambda D: D}
_RULES = ["D >= 1", "Hkv >= 1 and H % Hkv == 0", *windows.RULES]
_SHARED: dict[str, Any] = {
    "dtypes": {"F": FLOATS, "I": ("int32", "int64")},
    "derived": windows.LSE_TYPE,
    "opt_in": windows.OPTIONS,
    "portable": True,
}


def _cuts(rng: opcase.Rng, total: int, count: int) -> Array:
    """The bounds of `count` sequences, of which none is empty if there are enough tokens."""
    least = int(total >= count)
    inner = np.sort(rng.integers(0, total - least * count + 1, count - 1))
    return np.concatenate([[0], inner + least * np.arange(1, count), [total]])


def _key_cuts(rng: opcase.Rng, cu_seqlens_q: Array, B: int, L: int, S: int) -> Array:
    """Each sequence has its queries' keys, and some of the others before them."""
    return cu_seqlens_q + _cuts(rng, S - L, B) if S >= L else _cuts(rng, S, B)


def _spans(name: str, bounds: AnyArray, total: int) -> Iterator[slice]:
    cuts = bounds.tolist()
    if cuts[0] != 0 or cuts[-1] != total or cuts != sorted(cuts):
        raise opcase.BadParam(f"{name} must run from 0 to {total}, and never fall")
    return itertools.starmap(slice, itertools.pairwise(cuts))


def _one_sequence(
    q: AnyArray,
    k: AnyArray,
    v: AnyArray,
    band: tuple[bool, int, int],
    scale: float | None,
    softcap: float,
) -> tuple[AnyArray, AnyArray]:
    """Tensors are [tokens, heads, features], and the queries are the last tokens."""
    offset = len(k) - len(q)
    q, k, v = (tensor.swapaxes(0, 1)[None] for tensor in (q, k, v))
    y, lse = windows.attend(q, k, v, windows.band(q, k, offset, *band), scale, softcap)
    return y[0].swapaxes(0, 1), lse[0]


@opcase.op(
    inputs={
        "q": Tensor("F[L, H, D]", data=windows.features),
        "k": Tensor("F[S, Hkv, D]", data=windows.features),
        "v": "F[S, Hkv, Dv]",
        "cu_seqlens_q": Tensor("I[B + 1]", data=lambda rng, B, L: _cuts(rng, L, B)),
        "cu_seqlens_k": Tensor("I[B + 1]", data=_key_cuts),
    },
    outputs={"y": "F[L, H, Dv]", "lse": windows.lse_of("H, L")},
    defaults={"B": 3, "L": 13, "S": lambda L: L, **_HEADS},
    where=["B >= 1", *_RULES],
    work="2 * H * L * S * (D + Dv) / B",
    **_SHARED,
)
def varlen_attention(
    q: AnyArray,
    k: AnyArray,
    v: AnyArray,
    cu_seqlens_q: AnyArray,
    cu_seqlens_k: AnyArray,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    window_left: int = -1,
    window_right: int = -1,
    softcap: float = 0.0,
) -> tuple[AnyArray, AnyArray]:
    """`windowed_attention` of B sequences that lie end to end, with L queries and S keys in all.

    Sequence b has the queries from cu_seqlens_q[b] up to cu_seqlens_q[b + 1], and its keys
    likewise. Bounds that fall, or do not span the tensor, are BAD_PARAM. A sequence's queries are
    its last tokens, as with align="bottom_right".
    """
    band = (is_causal, window_left, window_right)
    queries = _spans("cu_seqlens_q", cu_seqlens_q, len(q))
    spans = zip(queries, _spans("cu_seqlens_k", cu_seqlens_k, len(k)), strict=True)
    y, lse = zip(
        *(_one_sequence(q[i], k[j], v[j], band, scale, softcap) for i, j in spans), strict=True
    )
    xp = opcase.namespace(q)
    return xp.concat(y), xp.concat(lse, axis=1)


def _lengths(rng: opcase.Rng, B: int, L: int, width: int, page_size: int) -> Array:
    """The last sequence fills its table, and the first ends with a page. Each holds its queries."""
    capacity = width * page_size
    lengths = rng.integers(min(L, capacity), capacity + 1, B)
    lengths[:1] = np.maximum(lengths[:1] // page_size, min(-(-L // page_size), width)) * page_size
    lengths[-1:] = capacity
    return lengths


def _table(rng: opcase.Rng, B: int, width: int, pages: int) -> Array:
    """Pages in no order. Sequences share them only if there are too few."""
    return np.resize(rng.permutation(pages), (B, width))


def _slots(
    cache: AnyArray, block_table: AnyArray, seq_lens: AnyArray
) -> Iterator[tuple[AnyArray, AnyArray]]:
    """For each sequence, the page of each of its tokens, and its place there."""
    pages, page_size = cache.shape[:2]
    capacity = block_table.shape[1] * page_size
    # As lists, so that the checks do not wait for a device once for every sequence.
    for table, entries, length in zip(
        block_table, block_table.tolist(), seq_lens.tolist(), strict=True
    ):
        if not 0 <= length <= capacity:
            raise opcase.BadParam(f"seq_lens must be in [0, {capacity}]")
        if not all(0 <= page < pages for page in entries[: -(-length // page_size)]):
            raise opcase.BadParam(f"block_table must name pages in [0, {pages})")
        tokens = opcase.namespace(cache).arange(length)
        yield table[tokens // page_size], tokens % page_size


def _unused(k_cache: Array, block_table: Array, seq_lens: Array) -> Array:
    unused = np.ones((*k_cache.shape[:2], 1, 1), bool)
    for at in _slots(k_cache, block_table, seq_lens):
        unused[at] = False
    return unused


@opcase.op(
    inputs={
        "q": Tensor("F[B, L, H, D]", data=windows.features),
        "k_cache": Tensor("F[pages, page_size, Hkv, D]", data=windows.features, unread=_unused),
        "v_cache": Tensor("F[pages, page_size, Hkv, Dv]", unread=_unused),
        "block_table": Tensor("I[B, width]", data=_table),
        "seq_lens": Tensor("I[B]", data=_lengths),
    },
    outputs={"y": "F[B, L, H, Dv]", "lse": windows.lse_of("B, H, L")},
    defaults={
        "B": 3,
        "L": 1,
        "width": 3,
        "page_size": 16,
        **_HEADS,
        "pages": lambda B, width: B * width + 2,
    },
    where=["B >= 1", "pages >= 1 and page_size >= 1", *_RULES],
    work="2 * B * H * L * width * page_size * (D + Dv)",
    **_SHARED,
)
def paged_attention(
    q: AnyArray,
    k_cache: AnyArray,
    v_cache: AnyArray,
    block_table: AnyArray,
    seq_lens: AnyArray,
    *,
    is_causal: bool = True,
    scale: float | None = None,
    window_left: int = -1,
    window_right: int = -1,
    softcap: float = 0.0,
) -> tuple[AnyArray, AnyArray]:
    """`windowed_attention` of each sequence's last L tokens, whose keys the cache already holds.

    Sequence b has seq_lens[b] tokens. Its token t is at place t % page_size of the page
    block_table[b, t // page_size]. Nothing else of the cache is read, and the table's later entries
    may hold anything. A length beyond the table, or a used page outside the cache, is BAD_PARAM.
    """
    band = (is_causal, window_left, window_right)
    results = []
    for queries, at in zip(q, _slots(k_cache, block_table, seq_lens), strict=True):
        results.append(_one_sequence(queries, k_cache[at], v_cache[at], band, scale, softcap))
    y, lse = zip(*results, strict=True)
    xp = opcase.namespace(q)
    return xp.stack(y), xp.stack(lse)
