"""The cases that a file stands for: its own variants, then those of the files that it reuses."""

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from opcase.case.nodes import all_tensors, overlaid, path_in_overlay
from opcase.case.source import CaseFile
from opcase.errors import CaseError
from opcase.files import SUFFIXES, as_path
from opcase.schema import Message

# Told of reused files before they are read, so that it can notice a later change to them.
Watch = Callable[[list[str]], None]

CHANGED = "the case is not as it was when the tests were listed"


class Section(NamedTuple):
    """The variants that are written in one file."""

    source: CaseFile
    # Their numbers among all of the reusing file's variants.
    numbers: range
    # The entry of `reuse` that names the file; None for the reusing file itself.
    entry: int | None = None


class Variants:
    """Every variant of a file, by number. Each is put together only when it is asked for."""

    def __init__(self, source: CaseFile, watch: Watch | None) -> None:
        self.source, self._watch = source, watch

    @cached_property
    def sections(self) -> list[Section]:
        source, base = self.source, self.source.base
        sections = []
        if source.node.variant or not base.reuse:
            sections.append(Section(source, range(len(source.node.variant) or 1)))
        if base.reuse and any(tensor.HasField("path") for tensor in all_tensors(base)):
            raise CaseError("a file that reuses cases cannot give them data files", ("reuse", 0))
        for entry in range(len(base.reuse)):
            for path in self._paths(entry):
                reused = self._opened(path, entry)
                first = sections[-1].numbers.stop if sections else 0
                numbers = range(first, first + (len(reused.node.variant) or 1))
                sections.append(Section(reused, numbers, entry))
        return sections

    def _paths(self, entry: int) -> list[Path]:
        written = str(self.source.base.reuse[entry])
        named = self.source.path.parent / as_path(written)
        try:
            paths = sorted(named.iterdir()) if named.is_dir() else [named]
        except (OSError, ValueError) as error:
            raise CaseError(f"cannot reuse {written}: {error}", ("reuse", entry)) from None
        cases = [
            path
            for path in paths
            if path.suffix.lower() in SUFFIXES and not path.name.startswith(".")
        ]
        if not cases:
            problem = f"cannot reuse {written}: it is neither a case file nor a folder of them"
            raise CaseError(problem, ("reuse", entry))
        return cases

    def _opened(self, path: Path, entry: int) -> CaseFile:
        if self._watch:
            self._watch([str(path)])
        reused = None
        try:
            reused = CaseFile(str(path), self.source.limits)
            if reused.base.reuse:
                raise CaseError("it reuses cases itself", ("reuse", 0))
            if not reused.op_name:
                raise CaseError("it has no op_name")
        except CaseError as error:
            place = self._place(path, reused.line(error) if reused else 0)
            raise CaseError(f"cannot reuse {place}: {error}", ("reuse", entry)) from None
        return reused

    def section_of(self, number: int) -> Section:
        for section in self.sections:
            if number in section.numbers:
                return section
        raise CaseError(CHANGED)

    def node(self, number: int) -> Message:
        section = self.section_of(number)
        written = section.source.variant(number - section.numbers.start)
        if section.entry is None:
            return written
        node = overlaid(self.source.base, written)
        node.op_name = self.source.base.op_name
        return node

    def locate(self, error: CaseError, number: int) -> tuple[int, str]:
        """An error's line in this file and, if it lies in a reused one, its place there."""
        try:
            section = self.section_of(number)
        except CaseError:
            return self.source.line(error), ""
        if section.entry is None:
            return self.source.line(error, number), ""
        reused, index = section.source, number - section.numbers.start
        at = path_in_overlay(self.source.base, reused.variant(index), error.at)
        if at is None:
            return self.source.line(error), ""
        place = self._place(reused.path, reused.line(CaseError("", at), index))
        return self.source.line(CaseError("", ("reuse", section.entry))), place

    def _place(self, path: Path, line: int) -> str:
        name = os.path.relpath(path, self.source.path.parent)
        return f"{name}:{line}" if line else name
