"""Per-case settings, from the case itself and from [tool.opcase]."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from opcase import schema
from opcase.arrays.dtypes import NAMES
from opcase.case.criteria import paired
from opcase.case.plan import Plan
from opcase.case.scan import FieldPath
from opcase.case.sweep import checked_expression, evaluated
from opcase.errors import CaseError, NotSupported, Skip, UsageError, suggestion
from opcase.ops.accuracy import ACCURACY_FIELDS, PRECISIONS, ROUNDINGS, Accuracy, Criterion
from opcase.ops.call import Call
from opcase.ops.registry import registry
from opcase.options import Options
from opcase.records import Test
from opcase.schema import Message

_NARROW_ACCUMULATORS = {"DTYPE_HALF": "float16", "DTYPE_BFLOAT16": "bfloat16"}
_EXTRAS = ("extra_rtol", "extra_atol")


@dataclass
class Settings:
    """What applies to one test, once every matching entry is taken in."""

    tags: list[str] = field(default_factory=list)
    skip: str | None = None
    xfail: str | None = None
    criteria: tuple[Criterion, ...] | None = None
    accuracy: Accuracy = field(default_factory=Accuracy)

    def raise_if_skipped(self) -> None:
        if self.skip is not None:
            raise Skip(self.skip or "the case asks to be skipped")

    def restate_accuracy(self, node: Message) -> None:
        """Writes what these say about accuracy into another case."""
        stated = self.accuracy.stated()
        extras = {name: stated.pop(name, {}) for name in _EXTRAS}
        if stated:
            node.setting.add(**stated)
        for name, amounts in extras.items():
            for target, amount in amounts.items():
                node.setting.add(**{name: amount}, extra_for=target or None)


class Configured:
    """The entries of [[tool.opcase.setting]]: a Setting's fields, and `match` for test names."""

    def __init__(self, options: Options) -> None:
        self._limits = options.limits
        self._entries = [
            (str(entry.get("match", "*")), _parsed(entry)) for entry in options.settings
        ]

    def settings(self, test: Test, plan: Plan) -> Settings:
        settings = Settings()
        accuracy: dict[str, Any] = {"precision": _permitted_precision(plan, test.backend)}
        for entry, at in self._matching(test, plan):
            _check_accuracy(entry, plan, at)
            settings.tags += entry.tags
            for name in filter(entry.HasField, ("skip", "xfail")):
                setattr(settings, name, getattr(entry, name))
            # An entry for every kernel and point was written for the op's first dtype.
            is_for_these_dtypes = not plan.draft.is_retyped or entry.backend or entry.where
            for name in filter(entry.HasField, ACCURACY_FIELDS):
                if name in _EXTRAS:
                    accuracy.setdefault(name, {})[entry.extra_for] = getattr(entry, name)
                elif is_for_these_dtypes or name not in ("rtol", "atol"):
                    accuracy[name] = getattr(entry, name)
            if is_for_these_dtypes and (entry.evaluation_criterion or entry.evaluation_threshold):
                settings.criteria = paired(
                    entry.evaluation_criterion, entry.evaluation_threshold, (), at
                )
        settings.accuracy = Accuracy(**accuracy)
        return settings

    def apply_alike(self, test: Test, plan: Plan, other: Call) -> bool:
        """Whether another call of the op would have the same settings as the case's own."""
        own = [entry for entry, _ in self._matching(test, plan)]
        return own == [entry for entry, _ in self._matching(test, plan, other.scope)]

    def _matching(
        self, test: Test, plan: Plan, scope: dict[str, Any] | None = None
    ) -> Iterator[tuple[Message, FieldPath]]:
        entries: list[tuple[Message, FieldPath]] = [
            (entry, ("setting", index)) for index, entry in enumerate(plan.draft.node.setting)
        ]
        names = (f"{test.suite}.{test.case}", f"{test.suite}.{test.case}/{test.backend}")
        for pattern, entry in self._entries:
            if any(fnmatchcase(name, pattern) for name in names):
                entries.append((entry, ()))
        for entry, at in entries:
            if entry.backend and not fnmatchcase(test.backend, entry.backend):
                continue
            if entry.where:
                rule = checked_expression(plan.op, entry.where, at, self._limits)
                if not evaluated(rule, {"seed": plan.draft.seed} | (scope or plan.scope), at):
                    continue
            yield entry, at


def _check_accuracy(entry: Message, plan: Plan, at: FieldPath) -> None:
    if not (entry.rtol >= 0 and entry.atol >= 0):
        raise CaseError("rtol and atol must be numbers of 0 or more", at)
    if not all(0 <= getattr(entry, name) < math.inf for name in _EXTRAS):
        raise CaseError("extra_rtol and extra_atol must be finite numbers of 0 or more", at)
    choices = {
        "precision": PRECISIONS,
        "rounding": ROUNDINGS,
        "extra_for": (*plan.op.in_both_directions()[1], *NAMES),
    }
    for name, known in choices.items():
        value = getattr(entry, name)
        if entry.HasField(name) and value not in known:
            raise CaseError(f"unknown {name} {value}{suggestion(value, known)}", at)


def _permitted_precision(plan: Plan, backend: str) -> str | None:
    """What the op's message lets a kernel compute in, unless the kernel declares its own."""
    if not plan.op.message:
        return None
    accumulator = plan.params.get("compute_type") or plan.params.get("compute_dtype")
    precision = _NARROW_ACCUMULATORS.get(str(accumulator))
    has_float32 = any(tensor.dtype == "float32" for tensor in plan.inputs.values())
    if precision is None and plan.params.get("allow_tf32") and has_float32:
        precision = "tf32"
    with suppress(NotSupported):
        if precision and (kernel := registry.kernel(plan.op.name, backend)) and kernel.precision:
            return None
    return precision


def _parsed(entry: dict[str, Any]) -> Message:
    from google.protobuf import json_format

    setting = schema.message_class("Setting")()
    known = ("match", *setting.DESCRIPTOR.fields_by_name)
    for key in entry.keys() - known:
        raise UsageError(f"[[tool.opcase.setting]] has no key {key}{suggestion(key, known)}")
    try:
        return json_format.ParseDict({k: v for k, v in entry.items() if k != "match"}, setting)
    except json_format.ParseError as error:
        raise UsageError(f"[[tool.opcase.setting]]: {error}") from None
