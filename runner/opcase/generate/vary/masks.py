"""Other masks. A triangle or a window stays, since a kernel may have it built in."""

from collections.abc import Iterator

import numpy as np

from opcase.arrays.dtypes import Array
from opcase.generate.vary.change import Change
from opcase.generate.vary.integers import Integers, leaving_unread
from opcase.generate.vary.lengths import hard_lengths, listed


def for_plain_masks(integers: Integers) -> Iterator[Change]:
    """Those that are all true or all false, which a kernel may ignore and still pass."""
    for name, mask in integers.masks.items():
        if mask.ndim and mask.shape[-1] > 1 and (mask.all() or not mask.any()):
            other = mask.copy()
            other[..., -max(mask.shape[-1] // 3, 1) :] ^= True
            words = f"the end of each row of {name} inverted"
            yield leaving_unread(integers.change("indices", words, name, other))


def hard_masks(integers: Integers, is_thorough: bool) -> Iterator[Change]:
    """A row that hides everything has no agreed result, so only `thorough` has one."""
    for name, mask in integers.masks.items():
        rows = mask.reshape(-1, mask.shape[-1] if mask.ndim else 1)
        if len(rows) < 2 or mask.all() or not mask.any():
            continue
        if (lengths := _padded_lengths(rows)) is not None:
            hard = hard_lengths(integers, rows.shape[1])[: len(rows) - 1]
            lengths[1 : len(hard) + 1] = hard
            other = (np.arange(rows.shape[1]) < lengths[:, None]) == rows[:, :1]
            words = f"rows of length {listed(hard)} in {name}"
            yield integers.change("lengths", words, name, other.reshape(mask.shape))
        if is_thorough and (lengths is not None or is_scattered(mask)):
            for value in (False, True):
                other = rows.copy()
                other[len(rows) // 2] = value
                words = f"a row of {name} that is all {value}"
                yield integers.change("lengths", words, name, other.reshape(mask.shape))


def is_scattered(mask: Array) -> bool:
    """Whether it looks drawn at random, with no runs along any axis."""
    changes = (np.diff(mask.astype(bool), axis=at) for at, n in enumerate(mask.shape) if n > 2)
    share = np.mean(mask)
    return bool(mask.size > 8 and all(x.mean() > share * (1 - share) for x in changes))


def _padded_lengths(rows: Array) -> Array | None:
    """If each row is a sequence and then its padding. Lengths that rise are a triangle's."""
    lengths = np.count_nonzero(rows == rows[0, 0], axis=1)
    is_padded = ((np.arange(rows.shape[1]) < lengths[:, None]) == (rows == rows[0, 0])).all()
    has_few_rows = len(rows) < rows.shape[1] / 2
    rises = len(rows) > 2 and (np.diff(lengths) == 1).mean() > 0.5
    return (
        np.asarray(lengths) if is_padded and has_few_rows and lengths.all() and not rises else None
    )
