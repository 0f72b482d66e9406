"""opcase's pytest plugin. It imports opcase only when it meets a file that may be a case."""

from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

MISUSE = pytest.StashKey[str]()
# opcase has this list too, and is not imported to get it.
_SUFFIXES = (".prototxt", ".pbtxt", ".txtpb", ".textproto", ".pb")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("opcase", "kernel tests from case files")
    for name, metavar, text in (
        ("backend", "NAME", "a backend to test; by default your own, else numpy"),
        ("plugin", "FILE_OR_MODULE", "Python that declares ops or kernels"),
        ("library", "FILE", "a shared library, or a .c, .cpp or .cu file to compile"),
        ("proto", "FILE", "a fork's schema, for its parameter messages"),
        ("no-check", "NAME", "a check to switch off"),
        ("tag", "TAG", "only cases with this tag; '!TAG' leaves them out"),
    ):
        group.addoption(f"--opcase-{name}", action="append", metavar=metavar, help=text)
    for name, text in (
        ("guards", "add the generated guard tests of every op that the backends have"),
        ("workers", "run every kernel in a worker process, not only the compiled ones"),
        ("in-process", "run compiled kernels in pytest's process too"),
        ("fail-on-weak", "make a weak case a failure"),
        ("fail-on-skip", "make a skip a failure"),
        ("allow-outside-paths", "let a data path leave its case's folder"),
    ):
        group.addoption(f"--opcase-{name}", action="store_true", help=text)
    group.addoption("--opcase-device", metavar="DEVICE", help="where torch and CUDA kernels run")
    group.addoption(
        "--opcase-timeout", type=float, metavar="SECONDS", help="for a call in a worker"
    )
    group.addoption("--opcase-dump", metavar="DIR", help="save a failing test's tensors as .npy")
    group.addoption("--opcase-compat", choices=["mluop"], help="mluop_gtest's verdict and seeds")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix.lower() not in _SUFFIXES or file_path.name.startswith("."):
        return None
    from pytest_opcase.sniff import looks_like_case

    if not (parent.session.isinitpath(file_path) or looks_like_case(file_path)):
        return None
    from pytest_opcase.items import CaseFile

    return CaseFile.from_parent(parent, path=file_path)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(
    session: pytest.Session, config: pytest.Config, items: list[pytest.Item]
) -> Generator[None, None, None]:
    if config.getoption("opcase_guards"):
        from pytest_opcase.items import guard_items

        items += guard_items(session)
    if MISUSE in config.stash and not hasattr(config, "workerinput"):
        raise pytest.UsageError(config.stash[MISUSE])
    return (yield)


def pytest_terminal_summary(terminalreporter: Any) -> None:
    """pytest's own status is 0 for a run of skips, so such a run at least says so."""
    outcomes = {
        outcome
        for outcome in ("passed", "failed", "skipped", "xfailed")
        for report in terminalreporter.stats.get(outcome, ())
        if report.nodeid.partition("::")[0].lower().endswith(_SUFFIXES)
    }
    if outcomes == {"skipped"}:
        terminalreporter.write_line(
            "opcase: every case was skipped, so no kernel was tested; "
            "-rs shows why, and --opcase-fail-on-skip makes that a failure",
            red=True,
            bold=True,
        )
