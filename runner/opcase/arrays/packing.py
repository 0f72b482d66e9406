"""Types of under eight bits, between one element a byte and the bytes that a kernel gets.

The last axis is packed, with no padding. A row read as one little-endian number has its element i
at bit i * bits, so the first of two nibbles is the low one. DLPack and ONNX pack the same way.
"""

from typing import Any

import numpy as np

from opcase.arrays.dtypes import DTYPES, Array, name_of, numpy_dtype

# The dtypes in which a kernel may give packed bytes. PyTorch's float4_e2m1fn_x2 reads as uint8.
PACKED_FORMS = ("uint8", "int8")


def packed(values: Array) -> Array:
    """As uint8. The last axis must be a whole number of groups."""
    dtype = DTYPES[name_of(values.dtype)]
    codes = values.view(np.uint8) & np.uint8(2**dtype.bits - 1)
    return _regrouped(codes, dtype.bits, 8, dtype.group * dtype.bits)


def unpacked(stored: Array, name: str) -> Array:
    """The inverse of `packed`. The result has ml_dtypes' type of that name."""
    dtype = DTYPES[name]
    codes = _regrouped(stored.view(np.uint8), 8, dtype.bits, dtype.group * dtype.bits)
    return codes.view(numpy_dtype(name))


def unpacked_shape(shape: tuple[int, ...], name: str) -> tuple[int, ...]:
    """The shape of the elements that an array of bytes holds."""
    return (*shape[:-1], *(dim * 8 // DTYPES[name].bits for dim in shape[-1:]))


def _regrouped(fields: Array, old: int, new: int, word: int) -> Array:
    """Fields of `old` bits as fields of `new` bits, by way of words that hold whole ones."""
    word_type: type[np.unsignedinteger[Any]] = np.min_scalar_type(2**word - 1).type
    words = np.zeros((*fields.shape[:-1], fields.shape[-1] * old // word), word_type)
    for at in range(word // old):
        words |= fields[..., at :: word // old].astype(word_type) << word_type(at * old)
    result = np.empty((*fields.shape[:-1], fields.shape[-1] * old // new), np.uint8)
    for at in range(word // new):
        result[..., at :: word // new] = words >> word_type(at * new) & word_type(2**new - 1)
    return result


def with_groups_reversed(values: Array) -> Array:
    """What a kernel sees or gives if it takes the high bits for the first element."""
    group = DTYPES[name_of(values.dtype)].group
    return values.reshape(-1, group)[:, ::-1].reshape(values.shape)
