"""The HTML report: one file, with its data as JSON that the page's script turns into text nodes."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opcase.records import Result
from opcase.report.gtest_files import DISABLED, Report
from opcase.report.text import failure_text, safe, score_lines, worst_margin

_PARTS = Path(__file__).with_name("page")


def html_report(report: Report) -> Iterator[str]:
    head, tail = (_PARTS / "report.html").read_text(encoding="utf-8").split("/*DATA*/")
    yield head.replace("/*STYLE*/", (_PARTS / "report.css").read_text(encoding="utf-8"))
    started = time.strftime("%Y-%m-%d %H:%M", time.localtime(report.started))
    yield _as_json({"started": started, "seconds": report.seconds})[:-1] + ',"tests":['
    # Many tests share a file, a case's text or a reason, so each is written once.
    texts: dict[str, int] = {}
    results = (result for result in report.results() if result.cause != DISABLED)
    for index, result in enumerate(results):
        yield ("," if index else "") + _as_json(_row(result, texts)) + "\n"
    yield f'],"texts":{_as_json(list(texts))}}}'
    yield tail.replace("/*SCRIPT*/", (_PARTS / "report.js").read_text(encoding="utf-8"))


def _row(result: Result, texts: dict[str, int]) -> list[Any]:
    def shared(text: str) -> int:
        return texts.setdefault(safe(text), len(texts))

    margin, extras = worst_margin(result), result.extras
    details = {
        "cause": result.cause,
        "message": failure_text(result) if result.status != "passed" else "",
        "warnings": [safe(warning) for warning in result.warnings],
        "scores": score_lines(result)
        if len(result.scores) > 1 or result.status == "failed"
        else [],
        "rerun": safe(extras.get("rerun", "")),
        "case": [shared(extras["case"])] if "case" in extras else [],
        "heat": extras.get("heat_map"),
        "timings": extras.get("timings"),
    }
    return [
        result.name,
        *map(
            shared, (result.op, result.backend, result.file, result.status, " ".join(result.point))
        ),
        list(result.point.values()),
        None if margin is None else float(f"{min(margin, 1e300):.3g}"),
        round(result.seconds * 1000),
        {key: value for key, value in details.items() if value},
    ]


def _as_json(value: Any) -> str:
    """With no "<", nothing in it can end the script element."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")
