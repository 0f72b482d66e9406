"""The report files that a run was asked for."""

import itertools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from opcase.errors import UsageError
from opcase.report.gtest_files import Report, json_report, xml_report
from opcase.report.markdown import markdown_report
from opcase.writing import Kind, check_writable, replacing

KINDS = {
    "xml": Kind("an XML report", rb"<\?xml[^>]*>\s*<testsuites\b"),
    "json": Kind("a JSON report", rb'\{\s*"tests":.*"name": "AllTests"'),
    "html": Kind("an HTML report", rb"<!doctype html>.*<title>opcase report</title>"),
    "md": Kind("a Markdown report", rb"## opcase: \d+ failed"),
}


class Output(NamedTuple):
    """A report's format and its file."""

    kind: str
    path: Path

    @classmethod
    def parse(cls, text: str) -> "Output":
        """From KIND, KIND:FILE or KIND:FOLDER/. Raises UsageError if it cannot be written."""
        kind, _, place = text.partition(":")
        if kind not in KINDS:
            raise UsageError(
                f"unknown report format {kind!r}; use {', '.join(KINDS)}, as in xml:FILE"
            )
        path = Path(os.path.expanduser(place or f"test_detail.{kind}"))
        if place.endswith("/"):
            numbered = (f"opcase_{number}.{kind}" for number in itertools.count(1))
            names = itertools.chain([f"opcase.{kind}"], numbered)
            path = next(path / name for name in names if not (path / name).exists())
        check_writable(path, KINDS[kind])
        return cls(kind, path)

    def write(self, report: Report) -> None:
        if self.kind == "html":
            from opcase.report.html_page import html_report

            self.write_pieces(html_report(report))
        elif self.kind == "md":
            self.write_pieces(markdown_report(report))
        else:
            self.write_pieces(json_report(report) if self.kind == "json" else xml_report(report))

    def write_pieces(self, pieces: Iterable[str]) -> None:
        with replacing(self.path, KINDS[self.kind]) as stream:
            stream.writelines(piece.encode() for piece in pieces)
