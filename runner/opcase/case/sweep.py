"""A case as a set of points. One without a sweep has a single point, 0."""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opcase import schema
from opcase.case import cover
from opcase.case.axes import Axis, label_of
from opcase.case.draft import Draft, draft_of
from opcase.case.plan import DoesNotPack, make_plan
from opcase.case.scan import FieldPath
from opcase.errors import CaseError, suggestion
from opcase.ops.expression import Expression, ExpressionError, Scope, Unbound, parse_expression
from opcase.ops.op import Op
from opcase.options import Limits
from opcase.records import as_name
from opcase.schema import Message

_PLACEHOLDER = re.compile(r"\{([^{}]*)\}")
# For each point of a sample, how many may be drawn and rejected.
_TRIES_FOR_A_SAMPLE = 1000


def checked_expression(op: Op, text: str, at: FieldPath, limits: Limits) -> Expression:
    if len(text) > limits.expression:
        raise CaseError(
            f"the expression has {len(text)} characters, over the limit of {limits.expression} "
            "(--max-expression)",
            at,
        )
    try:
        expression = parse_expression(text)
    except ExpressionError as error:
        raise CaseError(str(error), at) from None
    for name in expression.names:
        if name not in op.names and name != "seed":
            raise CaseError(f"unknown symbol {name}{suggestion(name, sorted(op.names))}", at)
    if problem := op.misspelling(expression):
        raise CaseError(problem, at)
    return expression


def evaluated(expression: Expression, scope: Scope, at: FieldPath) -> Any:
    try:
        return expression(scope)
    except ExpressionError as error:
        raise CaseError(str(error), at) from None


class Sweep:
    """The points of one variant. A point is a number, which gives a position on every axis."""

    def __init__(self, op: Op, node: Message, limits: Limits, file: Path) -> None:
        self.node, self.limits = node, limits
        self.base = draft_of(op, node, file)
        self.axes = [Axis(op, entry, index) for index, entry in enumerate(node.sweep)]
        self._drops_invalid = schema.enum_name(node, "on_invalid") == "DROP"
        self.dropped = 0
        self._where = [
            checked_expression(op, text, ("where", index), limits)
            for index, text in enumerate(node.where)
        ]
        self._template = {
            text: checked_expression(op, text, ("name_template",), limits)
            for text in _PLACEHOLDER.findall(node.name_template)
            if text not in [axis.name for axis in self.axes]
        }
        self._groups = self._zipped_groups()
        self._lengths = [len(group[0].values) for group in self._groups]

    @property
    def combinations(self) -> int:
        """How many points there are before any is left out."""
        return math.prod(self._lengths)

    def _zipped_groups(self) -> list[list[Axis]]:
        """The axes that advance together. One without `zip` is a group of its own."""
        groups: dict[str | int, list[Axis]] = {}
        for index, (axis, entry) in enumerate(zip(self.axes, self.node.sweep, strict=True)):
            if axis.name in [other.name for other in self.axes[:index]]:
                raise CaseError(f"{axis.name} is swept twice", axis.at)
            group = groups.setdefault(entry.zip or index, [])
            if group and len(group[0].values) != len(axis.values):
                raise CaseError(
                    f"{axis.name} has {len(axis.values)} values, but is zipped with "
                    f"{group[0].name}, which has {len(group[0].values)}",
                    axis.at,
                )
            group.append(axis)
        return list(groups.values())

    def _positions(self, point: int) -> Iterator[tuple[Axis, int]]:
        for group, at in zip(self._groups, cover.positions(point, self._lengths), strict=True):
            for axis in group:
                yield axis, at

    # A subclass may override these two, and number its points otherwise. This class's own
    # methods therefore use the private ones.

    def draft(self, point: int) -> Draft:
        return self._draft(point)

    def labels(self, point: int) -> dict[str, str]:
        return self._labels(point)

    def _draft(self, point: int) -> Draft:
        draft = self.base.copy()
        for axis, position in self._positions(point):
            axis.apply(draft, position)
        return draft

    def _labels(self, point: int) -> dict[str, str]:
        return {axis.name: axis.label(position) for axis, position in self._positions(point)}

    def name(self, point: int) -> str:
        """What the variant and the point add to the file's stem."""
        if self.node.name_template:
            labels = self._labels(point)
            for text, expression in self._template.items():
                labels[text] = label_of(self._value(expression, point, ("name_template",)))
            parts = [_PLACEHOLDER.sub(lambda found: labels[found[1]], self.node.name_template)]
        else:
            parts = [axis.part_of_name(position) for axis, position in self._positions(point)]
        return as_name("".join(f"_{part.lstrip('_')}" for part in (self.node.name, *parts) if part))

    def _value(self, expression: Expression, point: int, at: FieldPath) -> Any:
        draft = self._draft(point)
        try:
            # Planning costs far more than the expression, and most name only swept values.
            return expression({"seed": draft.seed} | draft.values)
        except ExpressionError:
            plan = make_plan(draft)
        try:
            return expression({"seed": draft.seed} | plan.scope)
        except ExpressionError as error:
            if isinstance(error, Unbound) and plan.fault and at[0] == "where":
                return True  # an invalid point, which `on_invalid` deals with
            raise CaseError(str(error), at) from None

    def _keeps(self, point: int) -> bool:
        for index, rule in enumerate(self._where):
            if not self._value(rule, point, ("where", index)):
                return False
        if self._drops_invalid and self._is_invalid(point):
            self.dropped += 1
            return False
        return True

    def _is_invalid(self, point: int) -> bool:
        try:
            return make_plan(self._draft(point)).fault is not None
        except DoesNotPack:
            return True

    def points(self) -> Iterator[int]:
        """Those that the case keeps, in order. `dropped` counts the invalid ones on the way."""
        self.dropped = 0
        points = self._chosen()
        first = next(points, None)
        if first is None:
            at = ("where", 0) if self._where else ("sweep", 0)
            why = f"the op rejects {self.dropped}" if self.dropped else "`where` rejects all"
            raise CaseError(f"the sweep is left with no points: {why}", at)
        return itertools.chain([first], points)

    def _chosen(self) -> Iterator[int]:
        node, limit = self.node, self.limits.points
        total = self.combinations
        if schema.enum_name(node, "cover") == "PAIRWISE" and len(self._lengths) > 2:
            pairs = sum(a * b for a, b in itertools.combinations(self._lengths, 2))
            self._check_size(pairs, "pairs")
            points = cover.pairwise(self._lengths, self._keeps)
            if not node.HasField("sample"):
                return iter(points)
            chosen = cover.sampled(
                len(points), node.sample, node.sample_seed, lambda _: True, limit
            )
            return (points[index] for index in chosen)
        if node.HasField("sample"):
            self._check_size(min(node.sample, total), "points")
            tries = min(limit, _TRIES_FOR_A_SAMPLE * node.sample)
            return iter(cover.sampled(total, node.sample, node.sample_seed, self._keeps, tries))
        self._check_size(total, "points")
        return filter(self._keeps, range(total))

    def _check_size(self, count: int, unit: str) -> None:
        if count > self.limits.points:
            problem = f"the sweep has {count} {unit}, over the limit of {self.limits.points}"
            raise CaseError(f"{problem} (--max-points)", ("sweep", 0))
