"""How a run names its tests and fills its reports: in opcase's way, or in mluop_gtest's."""

from collections import Counter
from pathlib import Path

from opcase.options import HOST
from opcase.records import Result, Test
from opcase.report.text import safe, score_text

_UPSTREAM_TEST = "/TestSuite.mluOp/"


class Dialect:
    """opcase's own."""

    def named(self, tests: list[Test]) -> list[Test]:
        return tests

    def properties(self, result: Result) -> dict[str, str]:
        found = self._measurements(result)
        if result.warnings:
            found["warnings"] = "\n".join(result.warnings)
        return {safe(name): safe(value) for name, value in found.items()}

    def report_of_iteration(self, path: Path, iteration: int) -> Path:
        """Where a repeated run writes a report. gtest overwrites the one before."""
        return path

    def _measurements(self, result: Result) -> dict[str, str]:
        found = dict(result.properties)
        for output, scores in result.scores.items():
            for name, score in scores.items():
                found[f"{output}_{name.lower()}"] = score_text(name, score)
        for output, level in result.extras.get("rounding", {}).items():
            found[f"{output}_rounding"] = level
        for output, drift in result.extras.get("drift", {}).items():
            found[f"{output}_drift"] = f"{drift:.2f}"
        if "not_rerun" in result.extras:  # in a journal of format 1
            found["reruns"] = "left out"
        if "on_host" in result.extras:
            found["device"] = HOST
        for backend, timing in result.extras.get("timings", {}).items():
            for name, value in timing.items():
                found[f"{backend}_{name}"] = f"{value:.6g}"
        if "not_run" in result.extras:
            found["not_run"] = ", ".join(result.extras["not_run"])
        if "unguarded" in result.extras:
            found["unguarded"] = ", ".join(result.extras["unguarded"])
        if result.backend:
            found["backend"] = result.backend
        if result.status == "failed":
            found["cause"] = result.cause
        return dict(sorted(found.items()))


class Upstream(Dialect):
    """mluop_gtest's, for --compat=mluop."""

    def named(self, tests: list[Test]) -> list[Test]:
        counts: Counter[str] = Counter()
        named = []
        for test in tests:
            if test.task == "run":
                test = test._replace(alias=f"{test.suite}{_UPSTREAM_TEST}{counts[test.suite]}")
            named.append(test)
            counts[test.suite] += 1
        return named

    def report_of_iteration(self, path: Path, iteration: int) -> Path:
        stem, dot, rest = path.name.partition(".")
        return path.with_name(f"{stem}_{iteration}{dot}{rest}")

    def _measurements(self, result: Result) -> dict[str, str]:
        return dict(result.properties)


def dialect_for(compat: bool) -> Dialect:
    return Upstream() if compat else Dialect()


def is_upstream_name(name: str) -> bool:
    return _UPSTREAM_TEST in name


def value_param(name: str) -> str:
    """The parameter that gtest shows for a test with mluop_gtest's name; empty for others."""
    op, found, index = name.partition(_UPSTREAM_TEST)
    return f'("{op}", {index})' if found else ""
