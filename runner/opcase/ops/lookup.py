"""The op that a case names: ours, one that we lack, or a typo."""

from opcase import schema
from opcase.errors import CaseError, Skip
from opcase.ops.op import Op
from opcase.ops.registry import registry

_MOST_EDITS = 2


def op_for_case(name: str) -> Op:
    if op := registry.op(name):
        return op
    if name.upper() not in schema.enum("OpType").values_by_name or name.lower() != name:
        distance, nearest = min(
            ((_edits(name.lower(), known), known) for known in registry.op_names()), default=(9, "")
        )
        if distance <= _MOST_EDITS:
            raise CaseError(f"unknown op_name {name}; did you mean {nearest}?", ("op_name",))
    raise Skip(f"the op {name} is not known; a plugin can add it")


def _edits(first: str, second: str) -> int:
    """The Levenshtein distance, where that is small."""
    if abs(len(first) - len(second)) > _MOST_EDITS:
        return _MOST_EDITS + 1
    row = list(range(len(second) + 1))
    for i, letter in enumerate(first, 1):
        diagonal, row[0] = row[0], i
        for j, other in enumerate(second, 1):
            diagonal, row[j] = row[j], min(row[j] + 1, row[j - 1] + 1, diagonal + (letter != other))
    return row[-1]
