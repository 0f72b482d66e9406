"""Which of the reference's tensors the candidate has too."""

from collections import defaultdict
from typing import Any

import torch

from opcase.pairs.holdings import Held, Holdings, have_same_values


def shared_tensors(reference: Holdings, candidate: Holdings) -> dict[str, str]:
    """For each that it has, the candidate's name: the same object, name and values, or values."""
    ours, theirs = reference.tensors, candidate.tensors
    by_identity = {id(tensor): name for name, tensor in theirs.items()}
    pairs = {name: by_identity[id(x)] for name, x in ours.items() if id(x) in by_identity}
    taken = set(pairs.values())
    free = {name: x for name, x in theirs.items() if name not in taken}
    for name in [name for name in ours if name not in pairs and name in free]:
        if have_same_values(ours[name], free[name]):
            pairs[name] = name
            del free[name]
    alike = defaultdict(list)
    for name, tensor in free.items():
        alike[tensor.shape].append(name)
    by_value = {}
    for name in (name for name in ours if name not in pairs):
        others = alike[ours[name].shape]
        if other := next((n for n in others if have_same_values(ours[name], theirs[n])), None):
            others.remove(other)
            by_value[name] = other
    # Zeros and ones are alike by chance, unless they complete a match of two whole modules.
    is_whole = has_same_form(reference, candidate, pairs | by_value)
    for name, other in by_value.items():
        are_weights = reference.held[name].is_in_module and candidate.held[other].is_in_module
        if (is_whole and are_weights) or not _is_constant(ours[name]):
            pairs[name] = other
    return pairs


def has_same_form(reference: Holdings, candidate: Holdings, pairs: dict[str, str]) -> bool:
    """Whether every parameter of either has its like in the other."""
    return _parameters(reference) <= set(pairs) and _parameters(candidate) <= set(pairs.values())


def uncopied(reference: Holdings, candidate: Holdings, pairs: dict[str, str]) -> list[str]:
    """The weights that differ in nothing but their values, if the two have the same parameters."""
    if _parameters(reference) != _parameters(candidate):
        return []
    ours, theirs = reference.tensors, candidate.tensors
    names = [n for n in ours if n in theirs and n not in pairs and reference.held[n].is_in_module]
    # What a state_dict does not hold, such as a table of frequencies, is the candidate's own work.
    names.sort(key=lambda name: not reference.held[name].is_lasting)
    are_alike = all(ours[name].shape == theirs[name].shape for name in names)
    return names if names and are_alike and reference.held[names[0]].is_lasting else []


def _parameters(holdings: Holdings) -> set[str]:
    return {name for name, x in holdings.tensors.items() if isinstance(x, torch.nn.Parameter)}


def _is_constant(tensor: torch.Tensor) -> bool:
    return not tensor.numel() or bool((tensor == tensor.flatten()[0]).all())


def laid_out_as(held: Held, given: Any) -> Any:
    """With the strides of the tensor that it stands in for."""
    own = held.value
    if not held.is_in_module and own.itemsize > given.itemsize:  # the reference's wider copy
        given = given.to(own.dtype)
    steps = zip(own.shape, own.stride(), given.stride(), strict=False)
    is_alike = all(length < 2 or ours == theirs for length, ours, theirs in steps)
    if own.shape != given.shape or (is_alike and given.data_ptr() % 16 == 0):
        return given
    copy = torch.empty_like(own, dtype=given.dtype, device=given.device, requires_grad=False)
    return copy.copy_(given)
