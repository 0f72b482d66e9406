"""From what a case states to a whole call: every tensor's description and every parameter."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from opcase.case.draft import UNSTATED, Draft, geometry_problem
from opcase.case.values import inline_values
from opcase.errors import CaseError, Refusal
from opcase.ops import binding
from opcase.ops.dtypes import numpy_dtype, widened_itemsize
from opcase.ops.expression import ExpressionError
from opcase.ops.hook import Hook
from opcase.ops.op import Op
from opcase.ops.params import REQUIRED
from opcase.ops.spec import (
    Shape,
    TensorSpec,
    block_of,
    dense_strides,
    layout_rank,
    stated_axes,
    storage_length,
    styled_strides,
)

# Distinct sizes, so that a kernel cannot mix up two axes unnoticed.
_DEFAULT_SIZES = (5, 7, 3, 11, 2, 13)


@dataclass
class Plan:
    draft: Draft
    spec: dict[str, TensorSpec | None]
    params: dict[str, Any]
    # Parameters, symbols and facts about tensors: what expressions and hooks can name.
    scope: dict[str, Any]
    # For each output that is in place, its input.
    aliases: dict[str, str]
    # What the op's signature has against the call.
    fault: Refusal | None
    # For each input that is the same memory as an earlier one, that one.
    twins: dict[str, str]

    @property
    def op(self) -> Op:
        return self.draft.op

    @cached_property
    def inputs(self) -> dict[str, TensorSpec]:
        return {name: tensor for name in self.op.inputs if (tensor := self.spec[name])}

    @cached_property
    def outputs(self) -> dict[str, TensorSpec]:
        return {name: tensor for name in self.op.outputs if (tensor := self.spec[name])}

    @cached_property
    def elements(self) -> int:
        return sum(tensor.size for tensor in self.spec.values() if tensor)

    @cached_property
    def memory(self) -> int:
        """An estimate of a test's bytes: three copies as stored, and the reference's wide ones."""
        return sum(
            3 * max(storage_length(tensor), tensor.size) * numpy_dtype(tensor.dtype).itemsize
            + copies * tensor.size * widened_itemsize(tensor.dtype, tensor.size)
            for tensors, copies in ((self.inputs, 1), (self.outputs, 2))
            for tensor in tensors.values()
        )


def make_plan(draft: Draft) -> Plan:
    op = draft.op
    scope = _initial_scope(draft)
    stated = _stated_specs(draft)
    shapes = {name: binding.signature_shape(op, name, tensor) for name, tensor in stated.items()}
    _choose_sizes(draft, scope, shapes)
    spec: dict[str, TensorSpec | None] = {}
    aliases = op.aliases(scope)
    for name in op.tensors:
        present = _is_present(draft, name, scope)
        scope[f"{name}.present"] = present
        spec[name] = _tensor_spec(draft, name, scope, stated.get(name), spec) if present else None
    twins = _shared_memory(draft, spec, aliases)
    for name, source in aliases.items():
        if spec[name] and spec[source]:
            _check_in_place(draft, name, spec[source])
            spec[name] = spec[source]
    params = {name: scope[name] for name in op.params}
    plan = Plan(draft, spec, params, scope, aliases, None, twins)
    try:
        bound = binding.bind(op, spec, params)
    except Refusal as refusal:
        plan.fault, bound = refusal, {}
        binding.add_tensor_facts(scope, spec)
    for symbol in op.symbols if stated else ():
        if symbol in draft.values and bound.get(symbol, scope[symbol]) != scope[symbol]:
            raise CaseError(f"{symbol} is {scope[symbol]}, but the shapes make it {bound[symbol]}")
    scope.update(bound)
    return plan


def _initial_scope(draft: Draft) -> dict[str, Any]:
    op, scope = draft.op, dict(draft.values)
    for name, param in op.params.items():
        if name not in op.defaults and scope.setdefault(name, param.default) is REQUIRED:
            raise CaseError(f'{op.name} needs a value for {name}: param {{ name: "{name}" ... }}')
    for name, declared in op.tensors.items():
        tensor = draft.tensors.get(name, UNSTATED)
        if tensor.dtype and declared.dtype in op.dtypes and tensor.present is not False:
            scope.setdefault(declared.dtype, tensor.dtype)
        if tensor.present is not None or not declared.condition or declared.optional:
            scope[f"{name}.present"] = _is_present(draft, name, scope)
    for variable, choices in op.dtypes.items():
        if variable not in op.defaults:
            scope.setdefault(variable, choices[0])
    return scope


def _is_present(draft: Draft, name: str, scope: dict[str, Any]) -> bool:
    stated, declared = draft.tensors.get(name, UNSTATED).present, draft.op.tensors[name]
    if stated is not None:
        return stated
    try:
        return not declared.optional and (not declared.condition or bool(declared.condition(scope)))
    except ExpressionError:
        return False


def _stated_specs(draft: Draft) -> dict[str, TensorSpec]:
    """The shape and layout of each tensor whose shape the case gives."""
    shapes = {
        name: tensor.shape
        for name in draft.op.tensors
        if (tensor := draft.tensors.get(name, UNSTATED)).shape is not None
        and tensor.present is not False
    }
    for name, output in draft.op.dims_of.items():
        holder = draft.tensors.get(name, UNSTATED)
        if output not in shapes and holder.source in ("value_i", "value_l"):
            dims = tuple(inline_values(holder.entry, holder.source, "int64").tolist())
            if not geometry_problem(dims, None) and len(holder.shape or (0,)) == 1:
                shapes[output] = dims
    return {
        name: TensorSpec(shape, "", _layout(draft, name, len(shape)))
        for name, shape in shapes.items()
    }


def _stated_layout(draft: Draft, name: str) -> str | None:
    """A tensor's own layout, else one of those that it follows or that follow it."""
    leaders = draft.op.layout_leaders
    leader = leaders.get(name, name)
    kin = (name, leader, *(other for other, followed in leaders.items() if followed == leader))
    return next(filter(None, (draft.tensors.get(other, UNSTATED).layout for other in kin)), None)


def _layout(draft: Draft, name: str, rank: int) -> str:
    own = draft.tensors.get(name, UNSTATED).layout
    if own or name not in draft.op.layouts:
        return own or "ARRAY"
    choices = (_stated_layout(draft, name), *draft.op.layouts[name])
    fitting = (tag for tag in choices if tag and layout_rank(tag) in (rank, None))
    return next(fitting, draft.op.layouts[name][0])


def _choose_sizes(draft: Draft, scope: dict[str, Any], shapes: dict[str, Shape]) -> None:
    """Solve what the stated shapes determine, and give defaults to the rest, one at a time."""
    op = draft.op
    sizes = itertools.cycle(_DEFAULT_SIZES)
    unsolved = bool(shapes or op.derived)
    open_names = [name for name in (*op.defaults, *op.symbols) if name not in scope]
    while True:
        if unsolved:
            binding.solve(op, scope, shapes)
        open_names = [name for name in open_names if name not in scope]
        if not open_names:
            return
        ready = (
            n for n in open_names if not isinstance(d := op.defaults.get(n), Hook) or d.ready(scope)
        )
        name = next(ready, open_names[0])
        value: Any = op.defaults.get(name)
        if isinstance(value, Hook):
            try:
                value = value(scope)
            except (Refusal, ArithmeticError, LookupError, ValueError):
                value = None
        if value is None and name in op.params:
            value = op.params[name].default
        elif value is None and name in op.dtypes:
            value = op.dtypes[name][0]
        elif value is None:
            value = (next(sizes), next(sizes)) if name in op.stars else next(sizes)
        scope[name] = _fitted(draft, name, value) if name in op.stars else value


def _fitted(draft: Draft, star: str, default: Shape) -> Shape:
    """A star symbol's default, lengthened or cut to the rank of a stated layout."""
    for name in draft.op.layouts:
        declared, rank = draft.op.tensors[name], layout_rank(_stated_layout(draft, name) or "")
        if rank and declared.star is not None and declared.dims[declared.star].text == star:
            return tuple(
                itertools.islice(itertools.cycle(default), max(rank - declared.least_rank, 0))
            )
    return tuple(default)


def _tensor_spec(
    draft: Draft,
    name: str,
    scope: dict[str, Any],
    stated: TensorSpec | None,
    earlier: dict[str, TensorSpec | None],
) -> TensorSpec:
    op, tensor = draft.op, draft.tensors.get(name, UNSTATED)
    declared = op.tensors[name]
    dtype = tensor.dtype or scope.get(declared.dtype, declared.dtype)
    if declared.dtype in op.derived and dtype == declared.dtype:
        dtype = "float32"  # underivable, so the call is a refusal and any type will do
    if stated:
        shape, layout = stated.shape, stated.layout
    else:
        try:
            shape = tuple(max(dim, 0) for dim in binding.shape_from(declared, scope))
        except ExpressionError:  # likewise
            ranks = (len(other.shape) for other in earlier.values() if other)
            shape = (1,) * (declared.least_rank if declared.star is None else max(ranks, default=1))
        layout = _layout(draft, name, len(shape))
        if name in op.layouts:
            shape = tuple(shape[axis] for axis in stated_axes(layout, len(shape)))
    strides, is_blocked = tensor.strides, block_of(TensorSpec(shape, dtype, layout))
    if isinstance(strides, str):
        strides = None if is_blocked else styled_strides(shape, strides)
    if problem := geometry_problem(shape, strides):
        raise CaseError(f"{name} {problem}", tensor.at)
    if strides and is_blocked:
        raise CaseError(f"{name} cannot have both strides and the layout {layout}", tensor.at)
    if strides and (strides == dense_strides(shape) or not math.prod(shape)):
        strides = None
    return TensorSpec(shape, dtype, layout, strides)


def _shared_memory(
    draft: Draft, spec: dict[str, TensorSpec | None], aliases: dict[str, str]
) -> dict[str, str]:
    """Reads `same_as`: an output that has it joins `aliases`, and the inputs are returned."""
    twins: dict[str, str] = {}
    inputs = list(draft.op.inputs)
    for name, tensor in draft.tensors.items():
        if tensor.entry is None or not (source := tensor.entry.same_as) or not spec[name]:
            continue
        earlier = inputs[: inputs.index(name)] if name in inputs else inputs
        if source not in earlier or spec[source] != spec[name]:
            raise CaseError(
                f"{name} can be the same_as only an earlier input of its shape, strides and dtype",
                (*tensor.at, "same_as"),
            )
        (twins if name in inputs else aliases)[name] = source
    return twins


def _check_in_place(draft: Draft, name: str, source: TensorSpec | None) -> None:
    listed = draft.outputs.get(name, UNSTATED)
    if source is None or draft.node.HasField("expect_error"):
        return
    for fact in ("shape", "dtype"):
        own, shared = getattr(listed, fact), getattr(source, fact)
        if own is not None and own != shared:
            raise CaseError(
                f"the output {name} is in place, so its {fact} must be {shared}, not {own}",
                listed.at,
            )
