"""A case in a form that is easy to change: symbols and choices, with some inputs' values fixed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from opcase import schema
from opcase.arrays.dtypes import Array, narrowed, widened
from opcase.arrays.spec import Shape, TensorSpec, is_sparse, stated_axes, storage_length
from opcase.case.draft import UNSTATED, Draft, TensorDraft
from opcase.case.plan import Plan, make_plan
from opcase.case.tensors import make_inputs
from opcase.case.writer import MOST_INLINE, add_criteria, node_of, restate_verdict
from opcase.errors import CaseError
from opcase.ops.accuracy import Criterion
from opcase.ops.binding import signature_shape
from opcase.ops.op import Op
from opcase.ops.reference import Tensors, to_signature_order
from opcase.options import Options
from opcase.records import Test
from opcase.schema import Message


@dataclass(frozen=True)
class Recipe:
    """A draft, and what a written case needs beside it. Changing one makes another."""

    draft: Draft
    # In logical axis order. They are cropped to fit when a size changes.
    fixed: dict[str, Array] = field(default_factory=dict)
    # For a refusal: how far a tensor's dims are from those that the signature wants.
    offsets: dict[str, Shape] = field(default_factory=dict)
    # Settings, and the expected refusal.
    verdict: Message = None
    # For each output that is compared, its criteria; None if all are, and have none.
    criteria: Mapping[str, Sequence[Criterion]] | None = None

    @property
    def op(self) -> Op:
        return self.draft.op

    def with_values(self, values: dict[str, Any]) -> "Recipe":
        """None leaves a name to its default."""
        draft = self.draft.copy()
        draft.values = {k: v for k, v in (draft.values | values).items() if v is not None}
        return replace(self, draft=draft)

    def with_tensors(self, names: Iterable[str], **facts: Any) -> "Recipe":
        draft = self.draft.copy()
        for name in names:
            draft.change(name, **facts)
        return replace(self, draft=draft)

    def with_seed(self, seed: int) -> "Recipe":
        return replace(self, draft=replace(self.draft, seed=seed))

    @cached_property
    def plan(self) -> Plan | None:
        """None if the choices do not even make a call."""
        try:
            plan = make_plan(self.draft)
            if not self.offsets:
                return plan
            draft = self.draft.copy()
            for name, tensor in (plan.inputs | plan.outputs).items():
                offset = self.offsets.get(name) or (0,) * len(tensor.shape)
                shape = tuple(
                    max(dim + step, 0) for dim, step in zip(tensor.shape, offset, strict=True)
                )
                draft.change(name, shape=shape, layout=tensor.layout)
            draft.values = {k: v for k, v in draft.values.items() if k not in self.op.symbols}
            return make_plan(draft)
        except (CaseError, ValueError):
            return None

    @property
    def valid_plan(self) -> Plan:
        """The plan of a recipe that is known to have one, as it has run."""
        assert self.plan is not None
        return self.plan

    def given(self, plan: Plan) -> dict[str, Array]:
        return {
            name: _fitted(self.fixed[name], tensor, name in self.op.layouts)
            for name, tensor in plan.inputs.items()
            # A case would have to list the values of a sparse tensor's gaps too.
            if name in self.fixed and not is_sparse(tensor)
        }

    def inputs(self, plan: Plan, options: Options) -> dict[str, Array]:
        return make_inputs(plan, options, self.given(plan))

    def fixing(self, plan: Plan, values: Tensors) -> "Recipe":
        logical = {n: to_signature_order(self.op, plan.spec, n, x) for n, x in values.items()}
        return replace(self, fixed=self.fixed | logical)

    def frozen(self, options: Options) -> "Recipe":
        """A small case states all its values. A large one keeps its seeds, which are as exact."""
        if self.plan is None or self.plan.elements > MOST_INLINE:
            return self
        return self.fixing(self.plan, self.inputs(self.plan, options))

    def keeping_last(self, names: Iterable[str]) -> "Recipe":
        """With these fixed values cropped at their start, where `given` crops them at their end."""
        fixed = dict(self.fixed)
        for name in names:
            tensor = self.plan and self.plan.spec[name]
            if tensor and len(tensor.shape) == fixed[name].ndim:
                shape = signature_shape(self.op, name, tensor)
                fixed[name] = fixed[name][tuple(slice(-dim, None) for dim in shape)]
        return replace(self, fixed=fixed)

    def node(self, plan: Plan) -> Message:
        node = node_of(plan, self.given(plan))
        if self.criteria is not None:
            add_criteria(node, self.criteria)
        if self.verdict is not None:
            node.MergeFrom(self.verdict)
        return node

    def test(self, plan: Plan, backend: str) -> Test:
        content = self.node(plan).SerializeToString()
        return Test(self.op.name, "candidate", backend, "candidate.pb", content=content)


def _fitted(values: Array, tensor: TensorSpec, is_logical: bool) -> Array:
    shape = tensor.logical_shape if is_logical else tensor.shape
    if values.ndim == len(shape):
        values = np.asarray(values[tuple(map(slice, shape))])
    if values.shape != shape:
        values = np.resize(values, shape) if values.size else np.zeros(shape, values.dtype)
    if is_logical:
        values = values.transpose(stated_axes(tensor.layout, len(shape)))
    return narrowed(values if str(values.dtype) == tensor.dtype else widened(values), tensor.dtype)


def recipe_of(plan: Plan, inputs: Tensors, verdict: Message, keep_values: bool) -> Recipe:
    """The same call by its symbols. Values that the case wrote out are fixed."""
    op = plan.op
    restate_verdict(plan, verdict)
    if plan.draft.node.HasField("handle_param"):  # which says how drawn integers are rounded
        verdict.handle_param.CopyFrom(plan.draft.node.handle_param)
    stated = {name: value for name, value in plan.draft.values.items() if name in op.params}
    values = {name: plan.scope[name] for name in (*op.symbols, *op.dtypes)} | stated
    draft = Draft(op, verdict, values=values, seed=plan.draft.seed)
    for name, tensor in plan.spec.items():
        old = plan.draft.tensors.get(name, UNSTATED)
        draft.change(name, entry=_without_values(old))
        if op.tensors[name].optional or plan.fault:
            draft.change(name, present=tensor is not None)
        if tensor:
            draft.change(name, strides=tensor.strides)
        if tensor and name in op.layouts:
            draft.change(name, layout=tensor.layout)
        if old.source == "random_data" and name in op.inputs:
            draft.change(name, source=old.source)
    written = {
        name: array
        for name, array in inputs.items()
        if keep_values or plan.draft.tensors.get(name, UNSTATED).source not in ("", "random_data")
        if name not in op.dims_of or plan.draft.node.HasField("expect_error")
    }
    recipe = Recipe(draft, verdict=verdict).fixing(plan, written)
    return _with_deviations(recipe, plan)


def _without_values(tensor: TensorDraft) -> Message:
    if tensor.entry is None:
        return None
    entry = schema.message_class("Tensor")(same_as=tensor.entry.same_as)
    entry.random_data.CopyFrom(tensor.entry.random_data)
    return entry


def _with_deviations(recipe: Recipe, original: Plan) -> Recipe:
    """States what the symbols alone do not reproduce, as in a call that breaks the signature."""
    strideless = recipe.with_tensors(original.spec, strides=None)
    regular, offsets = make_plan(strideless.draft), {}
    for name, tensor in (original.inputs | original.outputs).items():
        usual = regular.spec[name] or tensor
        if usual.dtype != tensor.dtype:
            recipe = recipe.with_tensors([name], dtype=tensor.dtype)
        if len(usual.shape) != len(tensor.shape):
            recipe = recipe.with_tensors([name], shape=tensor.shape)
        elif usual.shape != tensor.shape:
            offsets[name] = tuple(a - b for a, b in zip(tensor.shape, usual.shape, strict=True))
    return replace(recipe, offsets=offsets)


def with_styled_strides(recipe: Recipe, plan: Plan) -> Recipe:
    """Strides by style, which go on fitting when the sizes change."""
    for name, tensor in (plan.inputs | plan.outputs).items():
        if tensor.strides:
            recipe = recipe.with_tensors([name], strides=_style_of(tensor, tensor.strides))
    return recipe


def _style_of(tensor: TensorSpec, strides: Shape) -> str:
    if min(strides) < 0:
        return "reversed"
    if storage_length(tensor) <= tensor.size:
        return "transposed"
    return "gapped" if strides[-1] == 1 else "padded"
