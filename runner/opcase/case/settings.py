"""Per-case settings, from the case itself and from [tool.opcase]."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from opcase import schema
from opcase.case.criteria import Criterion, paired
from opcase.case.outline import Path
from opcase.case.plan import Plan
from opcase.case.sweep import checked_expression, evaluated
from opcase.errors import CaseError, UsageError, suggestion
from opcase.ops.kernel import PRECISIONS
from opcase.options import Options
from opcase.records import Test
from opcase.schema import Message


@dataclass
class Settings:
    tags: list[str] = field(default_factory=list)
    skip: str | None = None
    xfail: str | None = None
    criteria: tuple[Criterion, ...] | None = None
    precision: str | None = None
    rtol: float | None = None
    atol: float | None = None


class Configured:
    """The entries of [[tool.opcase.setting]]: a Setting's fields, and `match` for test names."""

    def __init__(self, options: Options) -> None:
        self._limits = options.limits
        self._entries = [
            (str(entry.get("match", "*")), _parsed(entry)) for entry in options.settings
        ]

    def settings(self, test: Test, plan: Plan) -> Settings:
        settings = Settings()
        for entry, at in self._matching(test, plan):
            settings.tags += entry.tags
            for name in ("skip", "xfail", "precision", "rtol", "atol"):
                if entry.HasField(name):
                    setattr(settings, name, getattr(entry, name))
            if entry.evaluation_criterion or entry.evaluation_threshold:
                settings.criteria = paired(
                    entry.evaluation_criterion, entry.evaluation_threshold, (), at
                )
            if not (entry.rtol >= 0 and entry.atol >= 0):
                raise CaseError("rtol and atol must be numbers of 0 or more", at)
            if settings.precision not in (None, *PRECISIONS):
                hint = suggestion(entry.precision, PRECISIONS)
                raise CaseError(f"unknown precision {entry.precision}{hint}", at)
        return settings

    def _matching(self, test: Test, plan: Plan) -> Iterator[tuple[Message, Path]]:
        entries: list[tuple[Message, Path]] = [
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
                if not evaluated(rule, {"seed": plan.draft.seed} | plan.scope, at):
                    continue
            yield entry, at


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
