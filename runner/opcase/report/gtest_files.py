"""GoogleTest's XML and JSON reports, written a test at a time."""

import itertools
import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from opcase.records import Result, Test, split_name, value_param
from opcase.report.text import failure_text, safe, score_text, where_to_look

DISABLED = "disabled"


@dataclass(frozen=True)
class Report:
    """What a report is written from."""

    # Gives the results again on each call, with those of a suite together.
    results: Callable[[], Iterable[Result]]
    started: float
    seconds: float
    seed: int | None = None
    compat: bool = False


def _totals(report: Report) -> tuple[Counter[str], dict[str, Counter[str]], dict[str, float]]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    seconds: dict[str, float] = defaultdict(float)
    for result in report.results():
        suite = split_name(result.name)[0]
        counts[suite][DISABLED if result.cause == DISABLED else result.status] += 1
        seconds[suite] += result.seconds
    return sum(counts.values(), Counter()), counts, seconds


def _counts(counts: Counter[str]) -> dict[str, int]:
    return {"tests": counts.total(), "failures": counts["failed"], "disabled": counts[DISABLED]}


def _suites(report: Report) -> Iterator[tuple[str, Iterator[Result]]]:
    return itertools.groupby(report.results(), lambda result: split_name(result.name)[0])


def _identity(name: str, file: str, line: int) -> dict[str, Any]:
    param = {"value_param": param} if (param := value_param(name)) else {}
    return {"name": split_name(name)[1], **param, "file": safe(file), "line": line or 1}


def _outcome(result: Result) -> dict[str, str]:
    if result.cause == DISABLED:
        return {"status": "notrun", "result": "suppressed"}
    return {"status": "run", "result": "skipped" if result.status == "skipped" else "completed"}


def _message(result: Result) -> str:
    text = "\n".join([failure_text(result), *where_to_look(result)])
    return f"{safe(result.file or 'unknown file')}:{result.line or 1}\n" + (
        text if result.status == "failed" else safe(result.message)
    )


def properties_of(result: Result, compat: bool = False) -> dict[str, str]:
    found = dict(result.properties)
    if not compat:
        for output, scores in result.scores.items():
            found |= {f"{output}_{name.lower()}": score_text(name, v) for name, v in scores.items()}
        for backend, timing in result.extras.get("timings", {}).items():
            found |= {f"{backend}_{name}": f"{value:.6g}" for name, value in timing.items()}
        if result.backend:
            found["backend"] = result.backend
        if result.status == "failed":
            found["cause"] = result.cause
        found = dict(sorted(found.items()))
    if result.warnings:
        found["warnings"] = "\n".join(result.warnings)
    return {safe(name): safe(value) for name, value in found.items()}


def _stamp(moment: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(moment))


def json_report(report: Report) -> Iterator[str]:
    def timing(seconds: float) -> dict[str, str]:
        return {"timestamp": f"{_stamp(report.started)}Z", "time": f"{round(seconds, 3):g}s"}

    total, counts, seconds = _totals(report)
    seed = {} if report.seed is None else {"random_seed": report.seed}
    root = {**_counts(total), "errors": 0, **seed, **timing(report.seconds), "name": "AllTests"}
    yield json.dumps(root)[:-1] + ', "testsuites": ['
    for position, (suite, results) in enumerate(_suites(report)):
        head = {"name": suite, **_counts(counts[suite]), "errors": 0, **timing(seconds[suite])}
        yield ("," if position else "") + "\n  " + json.dumps(head)[:-1] + ', "testsuite": ['
        for index, result in enumerate(results):
            test = _identity(result.name, result.file, result.line)
            test |= {key: value.upper() for key, value in _outcome(result).items()}
            test |= timing(result.seconds) | {"classname": suite}
            test |= {k: v for k, v in properties_of(result, report.compat).items() if k not in test}
            if result.status == "failed":
                test["failures"] = [{"failure": _message(result), "type": ""}]
            elif result.status == "skipped" and result.cause != DISABLED:
                test["skipped"] = [{"message": _message(result)}]
            yield ("," if index else "") + "\n    " + json.dumps(test)
        yield "\n  ]}"
    yield "\n]}\n"


_XML_HEAD = '<?xml version="1.0" encoding="UTF-8"?>\n'


def _tag(tag: str, attributes: dict[str, Any], end: str = ">") -> str:
    def quoted(value: Any) -> str:
        return escape(str(value)).replace("\n", "&#x0A;").replace("\t", "&#x09;")

    return (
        f"<{tag}" + "".join(f' {key}="{quoted(value)}"' for key, value in attributes.items()) + end
    )


def xml_report(report: Report) -> Iterator[str]:
    def timing(seconds: float) -> dict[str, str]:
        stamp = f"{_stamp(report.started)}.{int(report.started % 1 * 1000):03}"
        return {"time": f"{seconds:.3f}", "timestamp": stamp}

    total, counts, seconds = _totals(report)
    seed = {} if report.seed is None else {"random_seed": report.seed}
    root = {**_counts(total), "errors": 0, **timing(report.seconds), **seed, "name": "AllTests"}
    yield _XML_HEAD + _tag("testsuites", root) + "\n"
    for suite, results in _suites(report):
        head = {
            "name": suite,
            **_counts(counts[suite]),
            "skipped": counts[suite]["skipped"],
            "errors": 0,
        }
        yield f"  {_tag('testsuite', head | timing(seconds[suite]))}\n"
        for result in results:
            test = _identity(result.name, result.file, result.line) | _outcome(result)
            yield f"    {_tag('testcase', test | timing(result.seconds) | {'classname': suite})}\n"
            if result.status != "passed" and result.cause != DISABLED:
                message = _message(result)
                kind, attributes = "skipped", {"message": message}
                if result.status == "failed":
                    kind, attributes = "failure", {"message": message, "type": ""}
                text = message.replace("]]>", "]]>]]&gt;<![CDATA[")
                yield f"      {_tag(kind, attributes)}<![CDATA[{text}]]></{kind}>\n"
            if properties := properties_of(result, report.compat):
                entries = (
                    _tag("property", {"name": k, "value": v}, "/>") for k, v in properties.items()
                )
                yield f"      <properties>{''.join(entries)}</properties>\n"
            yield "    </testcase>\n"
        yield "  </testsuite>\n"
    yield "</testsuites>\n"


def listing(tests: Sequence[Test], kind: str) -> Iterator[str]:
    """The report of --gtest_list_tests."""
    suites = {
        suite: [_identity(test.name, test.file, 1) for test in group]
        for suite, group in itertools.groupby(tests, lambda test: split_name(test.name)[0])
    }
    root = {"tests": len(tests), "name": "AllTests"}
    if kind == "json":
        listed = [
            {"name": name, "tests": len(its), "testsuite": its} for name, its in suites.items()
        ]
        yield json.dumps(root | {"testsuites": listed}, indent=2) + "\n"
        return
    yield _XML_HEAD + _tag("testsuites", root) + "\n"
    for name, its in suites.items():
        yield f"  {_tag('testsuite', {'name': name, 'tests': len(its)})}\n"
        yield from (f"    {_tag('testcase', test, ' />')}\n" for test in its)
        yield "  </testsuite>\n"
    yield "</testsuites>\n"
