"""Values written in a case file, to arrays and back."""

import re

import numpy as np

from opcase.arrays.dtypes import (
    DTYPES,
    INTEGERS,
    PACKED,
    PARTS,
    WITHOUT_NEGATIVE_ZERO,
    Array,
    bits,
    every_value,
    float_limits,
    integer_limits,
    narrowed,
    numpy_dtype,
    widened,
)
from opcase.case.bulk import extend_floats
from opcase.errors import CaseError
from opcase.schema import Message

_FIELD_TYPES = {"value_i": "i4", "value_l": "i8", "value_ui": "u4", "value_ul": "u8"}
_HEX = re.compile(r"(?:0[xX])?([0-9a-fA-F]+)")


def inline_values(tensor: Message, field: str, dtype: str) -> Array:
    """A flat array of the listed numbers; for a complex dtype, of their parts."""
    entries = getattr(tensor, field)
    part = PARTS.get(dtype, dtype)
    width = DTYPES[part].bytes_for(1)
    if dtype in INTEGERS:
        if field not in _FIELD_TYPES:
            raise CaseError(f"{field} cannot hold {dtype}; use value_i or value_l")
        return _integers(_as_array(entries, _FIELD_TYPES[field]), dtype)
    if field == "value_f":
        numbers = _as_array(entries, "f4")
        check_codes(numbers, part)
        return _half_from_text(numbers) if part == "float16" else narrowed(numbers, part)
    if field == "value_h":
        return from_patterns(_hex_patterns(entries[:], width), part)
    patterns = _as_array(entries, _FIELD_TYPES[field])
    if (field in ("value_l", "value_ul")) != (width == 8):
        raise CaseError(f"{field} cannot hold {dtype}; use value_f or value_h")
    if field == "value_ui" and int(patterns.max()) >> 8 * width:
        raise CaseError(f"the bit pattern {patterns.max()} does not fit {dtype}")
    return from_patterns(patterns, part)


def from_patterns(patterns: Array, dtype: str) -> Array:
    """Bit patterns, one for each element, as values of their type."""
    known = DTYPES[dtype]
    if dtype in PACKED:
        for pattern in patterns[(patterns < 0) | (patterns >= 2**known.bits)][:1]:
            problem = f"the bit pattern {int(pattern):#x} does not fit {dtype}"
            raise CaseError(f"{problem}; give one code of {known.bits} bits for each element")
    return patterns.astype(f"u{known.bytes_for(1)}").view(numpy_dtype(dtype))


def check_codes(numbers: Array, dtype: str) -> None:
    """A packed type has too few values to round to them unasked. A fnuz type overflows to NaN."""
    if dtype not in PACKED | WITHOUT_NEGATIVE_ZERO:
        return
    held = widened(narrowed(numbers, dtype))
    if dtype in WITHOUT_NEGATIVE_ZERO:
        for number in numbers[np.isnan(held) & ~np.isnan(numbers)][:1]:
            largest = float_limits(dtype)[2]
            raise CaseError(f"{number:g} has no code in {dtype}, whose largest is {largest:g}")
        return
    for number in numbers[held != numbers][:1]:
        values = np.unique(every_value(dtype) + 0)
        near = [*values[values < number][-1:], *values[values > number][:1]]
        nearest, verb = " and ".join(f"{value:g}" for value in near), "are" if near[1:] else "is"
        hint = f"the nearest {verb} {nearest}" if near else "it has no NaN"
        raise CaseError(f"{number:g} has no code in {dtype}; {hint}")


def _as_array(entries: Message, dtype: str) -> Array:
    # Newer protobuf hands over its buffer. In older ones a slice is the quickest way out.
    return np.array(entries if hasattr(entries, "__array__") else entries[:], dtype)


def _integers(numbers: Array, dtype: str) -> Array:
    if dtype != "bool":
        least, greatest = integer_limits(dtype)
        for extreme in (int(numbers.min()), int(numbers.max())):
            if not least <= extreme <= greatest:
                problem = f"the value {extreme} does not fit {dtype}"
                raise CaseError(f"{problem}, which holds {least} to {greatest}")
    return numbers.astype(numpy_dtype(dtype))


def _hex_patterns(words: list[str], width: int) -> Array:
    """All at once where the words are plain digits, and otherwise one by one."""
    digits = 2 * width
    try:
        if set(map(len, words)) == {digits}:
            packed = bytes.fromhex("".join(words))
        else:
            packed = bytes.fromhex("".join([word and word.zfill(digits) for word in words]))
        if len(packed) == width * len(words) and max(map(len, words)) <= digits:
            return np.frombuffer(packed, f">u{width}").astype(f"u{width}")
    except (ValueError, TypeError):
        pass
    patterns = []
    for word in words:
        found = _HEX.fullmatch(str(word))
        if not found or int(found[1], 16) >> 8 * width:
            raise CaseError(f"value_h {word!r} is not a hexadecimal number of {digits} digits")
        patterns.append(int(found[1], 16))
    return np.array(patterns, f"u{width}")


def _half_from_text(numbers: Array) -> Array:
    """MLU-OPS' rounding: it saturates from 65536, and rounds tiny numbers away from zero."""
    size, step = np.abs(numbers).astype(np.float64), 2.0**-24
    with np.errstate(invalid="ignore"):
        tiny = np.maximum(np.floor(size / step + 0.5), 1) * step
    size = np.where((size > 0) & (size < 2.0**-14), tiny, size)
    size = np.where((size >= 65536) & np.isfinite(size), 65504, size)
    return narrowed(np.copysign(size, numbers), "float16")


def store_values(tensor: Message, array: Array, dtype: str) -> None:
    """Write values bit for bit, readably where that is exact, in fields that MLU-OPS reads."""
    part = PARTS.get(dtype, dtype)
    flat = np.ascontiguousarray(array).reshape(-1).view(numpy_dtype(part))
    if dtype in INTEGERS:
        fields = {"int64": "value_l", "uint32": "value_ui", "uint64": "value_ul"}
        getattr(tensor, fields.get(dtype, "value_i")).extend(map(int, flat.tolist()))
    elif dtype in PACKED:
        extend_floats(tensor, flat.astype("<f4").tobytes())
    elif part not in ("float16", "float32", "float64"):
        tensor.value_ui.extend(bits(flat).tolist())
    elif flat.size and np.array_equal(flat, single := narrowed(flat, "float32")):
        extend_floats(tensor, single.astype("<f4").tobytes())
    else:
        digits = DTYPES[part].bits // 4
        tensor.value_h.extend(f"{word:0{digits}x}" for word in bits(flat).tolist())
