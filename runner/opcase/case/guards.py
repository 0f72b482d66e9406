"""Refusal tests made from a signature: a valid call with one thing wrong at a time."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from opcase.arrays.dtypes import INTEGERS
from opcase.arrays.spec import Shape
from opcase.case.draft import UNSTATED, Draft, Mutation
from opcase.case.nodes import overlaid
from opcase.case.plan import Plan, make_plan
from opcase.case.sweep import Sweep
from opcase.errors import CaseError
from opcase.ops.binding import input_fault
from opcase.ops.op import Op
from opcase.options import Limits
from opcase.records import as_name
from opcase.schema import Message

# A guard's name, and a changed call that the signature may or may not refuse.
_Try = tuple[str, Draft]

# A guard's point is that of its valid call times this, plus the index of its try.
_POINTS_PER_CALL = 1 << 16
# Several of each kind, in case the op admits the first.
_FLOAT_TYPES = ("float32", "complex128")
_INTEGER_TYPES = ("int32", "uint16", "bool")
_ODD_NUMBERS = {"negative": -100, "zero": 0, "large": 100}
# Longer than any list of axes or strides that an op takes.
_TOO_LONG = 9


class GuardSweep(Sweep):
    """A case with `guards: true`. Each valid call that it describes gives way to its mutations."""

    def __init__(self, op: Op, node: Message, limits: Limits, file: Path) -> None:
        super().__init__(op, node, limits, file)
        if node.HasField("expect_error"):
            raise CaseError("guards have their own statuses; drop expect_error", ("expect_error",))
        self.base.node = overlaid(node, type(node)(on_invalid="REFUSE"))
        self._tries = lru_cache(maxsize=1)(self._tries_of)

    def points(self) -> Iterator[int]:
        for call in super().points():
            for index, _ in _refused(self._tries(call), _is_distinct).values():
                yield call * _POINTS_PER_CALL + index

    def draft(self, point: int) -> Draft:
        return self._try_at(point)[1]

    def labels(self, point: int) -> dict[str, str]:
        return super().labels(point // _POINTS_PER_CALL)

    def name(self, point: int) -> str:
        return f"{super().name(point // _POINTS_PER_CALL)}_{as_name(self._try_at(point)[0])}"

    def _try_at(self, point: int) -> _Try:
        call, index = divmod(point, _POINTS_PER_CALL)
        return self._tries(call)[index]

    def _tries_of(self, call: int) -> list[_Try]:
        """They are not planned yet, so that running one guard costs less than listing all."""
        valid = _with_optional_inputs(super().draft(call))
        if valid.fault:
            raise CaseError(f"guards start from a valid call, but {valid.fault}", ("guards",))
        return list(_mutations(valid, [*(valid.inputs | valid.outputs)], valid.params))


def _with_optional_inputs(draft: Draft) -> Plan:
    """With the optional inputs that the case does not mention, if the op takes them all."""
    fuller = draft.copy()
    for name, declared in draft.op.inputs.items():
        if declared.optional and draft.tensors.get(name, UNSTATED).present is None:
            fuller.change(name, present=True)
    plan = make_plan(fuller)
    return make_plan(draft) if plan.fault else plan


def _is_distinct(plan: Plan) -> bool:
    """False where the changed input or parameter would be valid with outputs to match.

    That fault is one of the outputs, which have guards of their own.
    """
    op, mutation = plan.op, plan.draft.mutation
    own_outputs = op.outputs.keys() - op.inputs.keys()
    if (mutation and mutation.subject in own_outputs) or input_fault(op, plan.spec, plan.params):
        return True
    matched = plan.draft.copy()
    for name in own_outputs:
        matched.tensors.pop(name, None)
    return make_plan(matched).fault is not None


def mutated_plans(valid: Plan, tensors: list[str], params: Iterable[str]) -> dict[str, Plan]:
    """By name, the calls that the signature refuses once one of these tensors or params changes."""
    guards = _refused(_mutations(valid, tensors, params), lambda plan: True)
    return {name: plan for name, (_, plan) in guards.items()}


def _refused(
    tries: Iterable[_Try], is_wanted: Callable[[Plan], bool]
) -> dict[str, tuple[int, Plan]]:
    """For each name, the index and the plan of its first try that the signature refuses."""
    guards = {}
    for index, (name, draft) in enumerate(tries):
        with suppress(CaseError):
            if name not in guards and (plan := make_plan(draft)).fault and is_wanted(plan):
                guards[name] = index, plan
    return guards


def _mutations(valid: Plan, tensors: list[str], params: Iterable[str]) -> Iterator[_Try]:
    specs = valid.inputs | valid.outputs
    stated = Draft(valid.op, valid.draft.node, values=dict(valid.params))
    for name in tensors:
        spec = specs[name]
        stated.change(name, shape=spec.shape, dtype=spec.dtype, layout=spec.layout, present=True)

    def mutant(subject: str) -> Draft:
        draft = stated.copy()
        draft.mutation = Mutation(valid.draft, subject)
        return draft

    for name in tensors:
        if valid.aliases.get(name, name) != name:
            continue
        changes: list[tuple[str, str, Any]] = [
            *((label, "dtype", dtype) for label, dtype in _odd_dtypes(valid, name)),
            *((label, "shape", shape) for label, shape in _odd_shapes(specs[name].shape)),
        ]
        for label, fact, value in changes:
            draft = mutant(name)
            draft.change(name, **{fact: value})
            yield f"{name}_{label}", draft
    for variable in valid.op.dtypes:
        # All at once, since a kernel may check only that they agree.
        alike = [name for name in tensors if valid.op.tensors[name].dtype == variable]
        if len(alike) < 2:
            continue
        for dtype in _foreign_dtypes(valid.scope[variable]):
            draft = mutant(alike[0])
            for name in alike:
                draft.change(name, dtype=dtype)
            yield f"{variable}_dtype", draft
    for name in params:
        for label, value in _odd_values(valid, name):
            draft = mutant(name)
            draft.values[name] = value
            yield f"{name}_{label}", draft


def _foreign_dtypes(dtype: str) -> tuple[str, ...]:
    return _FLOAT_TYPES if dtype in INTEGERS else _INTEGER_TYPES


def _odd_dtypes(valid: Plan, name: str) -> Iterator[tuple[str, str]]:
    for dtype in _foreign_dtypes((valid.inputs | valid.outputs)[name].dtype):
        yield "dtype", dtype
    for dtype in valid.op.dtypes.get(valid.op.tensors[name].dtype, ()):
        yield "mixed_dtype", dtype


def _odd_shapes(shape: Shape) -> Iterator[tuple[str, Shape]]:
    def resized(axis: int, size: int) -> Shape:
        return (*shape[:axis], size, *shape[axis + 1 :])

    yield "rank_up", (*shape, 1)
    yield "rank_down", shape[:-1]
    axes = range(len(shape))
    for axis, step in itertools.product(axes, (1, 2)):
        yield f"dim{axis}", resized(axis, shape[axis] + step)
    for axis, step in itertools.product(axes, (1, 2)):
        yield f"dim{axis}_short", resized(axis, shape[axis] - step)
    for axis in axes:
        yield "would_broadcast", resized(axis, 1)


def _odd_values(valid: Plan, name: str) -> Iterator[tuple[str, Any]]:
    param = valid.op.params.get(name)
    # A kernel may do more than its op implements.
    if param is None or param.kind is bool or name in valid.op.unsupported:
        return
    if param.choices:
        if not param.is_list:
            yield from ((str(choice).lower(), choice) for choice in param.choices)
    elif param.kind in (int, float) and param.is_list:
        others = (valid.params[name] or ())[1:]
        yield from ((label, (param.kind(odd), *others)) for label, odd in _ODD_NUMBERS.items())
        yield "too_long", (param.kind(1),) * _TOO_LONG
    elif param.kind in (int, float):
        yield from ((label, param.kind(odd)) for label, odd in _ODD_NUMBERS.items())
