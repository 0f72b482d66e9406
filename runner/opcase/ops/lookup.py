"""The op that a case names: ours, one that we lack, or a typo."""

from difflib import SequenceMatcher, get_close_matches

from opcase import schema
from opcase.errors import CaseError, Skip
from opcase.ops.op import Op
from opcase.ops.registry import registry

# Short names of different ops are often a letter apart, as selu and silu are.
_SHORTEST_WITH_A_SLIP = 5
_SHORTEST_WITH_TWO_SLIPS = 20


def op_for_case(name: str) -> Op:
    """A typo fails, since a skip would lose the test. An op that nothing declares is skipped."""
    if op := registry.op(name):
        return op
    hint = ""
    is_upstreams = name.islower() and name.upper() in schema.enum("OpType").values_by_name
    if not is_upstreams:
        for known in get_close_matches(name.lower(), registry.op_names()):
            if _is_typo(name.lower(), known):
                raise CaseError(f"unknown op_name {name}; did you mean {known}?", ("op_name",))
            hint = hint or f" (the nearest name is {known})"
    raise Skip(f"the op {name} is not known; a plugin can add it{hint}")


def _is_typo(name: str, known: str) -> bool:
    if sorted(name) == sorted(known):
        return True
    # Another first letter usually makes another op: rsqrt, ifft, relu.
    if name[0] != known[0] or len(name) < _SHORTEST_WITH_A_SLIP:
        return False
    shared = sum(block.size for block in SequenceMatcher(None, name, known).get_matching_blocks())
    slips = max(len(name), len(known)) - shared
    return slips <= (1 if len(name) < _SHORTEST_WITH_TWO_SLIPS else 2)
