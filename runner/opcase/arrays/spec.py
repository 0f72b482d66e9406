"""A tensor's description, which separates its logical axes from its storage."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TypeAlias

import numpy as np

from opcase.arrays.dtypes import DTYPES, PACKED, Array, name_of, numpy_dtype
from opcase.arrays.packing import packed, unpacked

Shape: TypeAlias = tuple[int, ...]

_BLOCKS = {"nChw8c": 8, "nChw16c": 16}
_PLAIN = ("NCHW", "NHWC", "HWCN", "NCDHW", "NDHWC", "DHWCN", "NC", "NCL", "NLC", "TNC", "NTC")
LAYOUTS = ("ARRAY", *_PLAIN, *_BLOCKS)
LAYOUT_FROM_SCHEMA = {f"LAYOUT_{name.upper()}": name for name in LAYOUTS}

# For each logical axis (N, C, then the rest in order), its place among the stated dims.
_AXES = {
    name: (name.index("N"), name.index("C"), *(i for i, c in enumerate(name) if c not in "NC"))
    for name in _PLAIN
} | dict.fromkeys(_BLOCKS, (0, 1, 2, 3))


def layout_rank(layout: str) -> int | None:
    return len(_AXES[layout]) if layout in _AXES else None


def logical_axes(layout: str, rank: int) -> Shape:
    return _AXES[layout] if layout_rank(layout) == rank else tuple(range(rank))


def stated_axes(layout: str, rank: int) -> Shape:
    axes = logical_axes(layout, rank)
    return tuple(axes.index(axis) for axis in range(rank))


@lru_cache(1024)
def dense_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for dim in reversed(shape):
        strides.append(step)
        step *= max(dim, 1)
    return tuple(reversed(strides))


STRIDE_STYLES = ("dense", "padded", "transposed", "gapped", "reversed")
# A gap of this many elements is left as untouched memory, if a tensor has only so many of them.
_LEAST_SPARSE_GAP = 1 << 22
_MOST_SPARSE_GAPS = 4096
# Addresses are limited too, and a longer stride is more likely a slip.
_MOST_SPARSE_LENGTH = 1 << 35


def styled_strides(shape: Shape, style: str, dtype: str) -> Shape | None:
    """Strides for any shape. docs/cases.md describes the styles."""
    if style == "dense" or not shape:
        return None
    if dtype in PACKED:  # its rows move, and each stays dense
        if style in ("padded", "gapped"):
            return gapped_strides(shape, 3, DTYPES[dtype].group)
        rows = styled_strides(shape[:-1], style, "uint8")
        return rows and (*(step * shape[-1] for step in rows), 1)
    if style == "transposed":
        return dense_strides(shape[::-1])[::-1]
    if style == "gapped":
        return gapped_strides(shape, 3)
    if style == "reversed":
        return tuple(-step for step in dense_strides(shape))
    return (*dense_strides((*shape[:-1], 2 * shape[-1] + 3))[:-1], 2)


def gapped_strides(shape: Shape, gap: int, unit: int = 1) -> Shape:
    """A dense last axis, and after it gaps of `gap` units, then one more for each axis."""
    strides = [1]
    for count, dim in enumerate(reversed(shape[1:])):
        strides.append(strides[-1] * dim + (gap + count) * unit)
    return tuple(reversed(strides))


@dataclass(frozen=True)
class TensorSpec:
    """One tensor of a call.

    `shape` has the dims as the case lists them. That is the shape of the kernel's array too,
    except in a blocked layout: there it is the logical N, C, H, W, and the array has
    `storage_shape`. So it has for a type of under eight bits, whose last axis is packed into
    uint8, the first element in the lowest bits. `strides` count elements, and are None for a
    dense tensor.
    """

    shape: Shape
    dtype: str
    layout: str = "ARRAY"
    strides: Shape | None = None

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def logical_shape(self) -> Shape:
        """The dims in the order N, C, then the spatial axes, whatever the layout."""
        return tuple(self.shape[axis] for axis in logical_axes(self.layout, len(self.shape)))

    @cached_property
    def storage_shape(self) -> Shape:
        """The shape of the array that a kernel gets."""
        shape = element_shape(self)
        if self.dtype in PACKED and shape and shape[-1] > 0:
            return (*shape[:-1], DTYPES[self.dtype].bytes_for(shape[-1]))
        return shape

    def to_logical(self, array: Array) -> Array:
        """A kernel's array with its axes in logical order, and unpacked to ml_dtypes' type."""
        return from_storage(self, array).transpose(logical_axes(self.layout, len(self.shape)))

    def from_logical(self, array: Array) -> Array:
        """The inverse of `to_logical`. The padded channels of a blocked layout are zero."""
        return to_storage(self, array.transpose(stated_axes(self.layout, len(self.shape))))


# Every tensor of a call by name, outputs included; None for one that is absent.
Spec: TypeAlias = Mapping[str, TensorSpec | None]


def block_of(spec: TensorSpec) -> int:
    return _BLOCKS.get(spec.layout, 0) if len(spec.shape) == 4 else 0


def element_shape(spec: TensorSpec) -> Shape:
    """The shape in memory, counted in elements even where those are packed."""
    block = block_of(spec)
    if not block:
        return spec.shape
    batch, channels, height, width = spec.shape
    return (batch, -(-channels // block), height, width, block)


def in_bytes(spec: TensorSpec) -> TensorSpec:
    """For a packed tensor, the array of uint8 that holds it; any other tensor as it is."""
    if spec.dtype not in PACKED:
        return spec
    strides = spec.strides and (*map(DTYPES[spec.dtype].bytes_for, spec.strides[:-1]), 1)
    return TensorSpec(spec.storage_shape, "uint8", strides=strides)


def packing_problem(spec: TensorSpec) -> str:
    """Why a tensor cannot be packed, in words that follow its name."""
    group, shape = DTYPES[spec.dtype].group, element_shape(spec)
    if group == 1:
        return ""
    packs = f"is {spec.dtype}, which packs its last axis into whole bytes"
    if not shape:
        return f"{packs}, so it cannot be a scalar"
    if shape[-1] % group:
        return f"{packs}, so that length must be a multiple of {group}, not {shape[-1]}"
    if spec.strides and (spec.strides[-1] != 1 or any(s % group for s in spec.strides[:-1])):
        rule = f"its last stride must be 1 and the others multiples of {group}"
        return f"{packs}, so {rule}, not {list(spec.strides)}"
    return ""


def is_plain(spec: TensorSpec) -> bool:
    """Whether its memory has each element once and as it is: not packed, blocked or overlapping."""
    return spec.dtype not in PACKED and not block_of(spec) and not overlaps(spec)


def to_storage(spec: TensorSpec, values: Array) -> Array:
    """Values with the dims that the case lists, as a kernel's array."""
    if spec.dtype not in PACKED:
        return blocked(spec, values)
    return packed(blocked(spec, values.astype(numpy_dtype(spec.dtype), copy=False)))


def from_storage(spec: TensorSpec, array: Array, *, padding: bool = False) -> Array:
    """The inverse of `to_storage`, or else the padded channels. It may be unpacked already."""
    if spec.dtype in PACKED and name_of(array.dtype) != spec.dtype:
        array = unpacked(array, spec.dtype)
    return _unblocked(spec, array, padding)


def blocked(spec: TensorSpec, array: Array) -> Array:
    if not block_of(spec):
        return array
    batch, blocks, height, width, block = element_shape(spec)
    padded = np.zeros((batch, blocks * block, height, width), array.dtype)
    padded[:, : array.shape[1]] = array
    return np.ascontiguousarray(
        padded.reshape(batch, blocks, block, height, width).transpose(0, 1, 3, 4, 2)
    )


def _unblocked(spec: TensorSpec, array: Array, padding: bool) -> Array:
    """The logical channels of a blocked array, or else the padded ones."""
    if not block_of(spec):
        return array
    batch, blocks, height, width, block = array.shape
    planes = array.transpose(0, 1, 4, 2, 3).reshape(batch, blocks * block, height, width)
    return planes[:, spec.shape[1] :] if padding else planes[:, : spec.shape[1]]


def storage_length(spec: TensorSpec) -> int:
    """Elements from the first to the last, gaps included."""
    if spec.strides is None or not spec.size:
        return math.prod(element_shape(spec))
    return 1 + sum(map(abs, _reaches(spec)))


def _reaches(spec: TensorSpec) -> list[int]:
    """How far each axis leads, from its first element to its last."""
    if spec.strides is None or not spec.size:
        return []
    return [(dim - 1) * step for dim, step in zip(spec.shape, spec.strides, strict=True)]


def origin(spec: TensorSpec) -> int:
    """Where in its storage a tensor's first element is, which is 0 without negative strides."""
    return -sum(reach for reach in _reaches(spec) if reach < 0)


def occupied(spec: TensorSpec) -> list[range]:
    """The stretches of its storage that have elements: all of it, unless one stride is vast."""
    length = storage_length(spec)
    if spec.strides and _LEAST_SPARSE_GAP < length <= _MOST_SPARSE_LENGTH:
        reach, dim = max(zip(map(abs, _reaches(spec)), spec.shape, strict=True))
        step, each = reach // (dim - 1), length - reach
        if step - each >= _LEAST_SPARSE_GAP and dim <= _MOST_SPARSE_GAPS:
            return [range(start, start + each) for start in range(0, reach + 1, step)]
    return [range(length)]


def is_sparse(spec: TensorSpec) -> bool:
    return len(occupied(spec)) > 1


def overlaps(spec: TensorSpec) -> bool:
    """Whether the strides may put two elements in one place."""
    if spec.strides is None or not spec.size:
        return False
    reach = 1
    for step, dim in sorted(zip(map(abs, spec.strides), spec.shape, strict=True)):
        if dim > 1 and step < reach:
            return True
        reach += (dim - 1) * step
    return False


def as_stored(spec: TensorSpec, values: Array) -> Array:
    """Where strides put several elements in one place, all have the value of the last."""
    if not overlaps(spec):
        return values
    places = view_of(replace(spec, dtype="int64"), np.arange(storage_length(spec), dtype=np.int64))
    storage = np.zeros(storage_length(spec), values.dtype)
    storage[places] = values
    return np.asarray(storage[places])


def view_of(spec: TensorSpec, memory: Array, offset: int = 0) -> Array:
    """The elements, none of them packed, laid over contiguous memory from a byte offset."""
    strides, dtype = None, numpy_dtype(spec.dtype)
    if spec.strides and spec.size:
        strides = tuple(step * dtype.itemsize for step in spec.strides)
        offset += origin(spec) * dtype.itemsize
    return np.ndarray(element_shape(spec), dtype, memory.view(np.uint8), offset, strides)
