"""The commands that search: shrink and fuzz."""

import argparse
import math
import os
import random
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from opcase.case.discovery import case_files, default_paths
from opcase.cli.common import Parser, configured, schedule_of
from opcase.commands.search import fuzz as fuzzing
from opcase.commands.search.shrink import DEFAULT_FOLDER, DEFAULT_SECONDS, Workbench
from opcase.errors import UsageError, suggestion
from opcase.files import SUFFIXES
from opcase.records import Test, split_name
from opcase.report.dialects import dialect_for, is_upstream_name
from opcase.report.journal import STATE_FOLDER, Journal
from opcase.writing import ANYTHING, case_kind, check_replaceable, check_writable

# Candidates are small, and waiting out a hang is most of what shrinking one costs.
_TIMEOUT = 10.0


def shrink(arguments: list[str]) -> int:
    examples = [
        "softmax.sizes_dims33/mine --plugin mine.py",
        "big.prototxt --library k.c -o small.prototxt",
    ]
    parser = Parser("shrink", "Reduce a failing test to a small case file.", examples)
    add = parser.add_argument
    add("test", metavar="TEST", help="a test's name, or a case file for its first failing test")
    add(
        "paths",
        nargs="*",
        metavar="PATH",
        help="where the test is, if not in the last run or the usual cases",
    )
    add(
        "-o",
        "--output",
        default=DEFAULT_FOLDER,
        metavar="PATH",
        help=f"a file or a folder ({DEFAULT_FOLDER})",
    )
    add(
        "--seconds",
        type=float,
        default=DEFAULT_SECONDS,
        help=f"the time budget ({DEFAULT_SECONDS:g})",
    )
    add("--compat", choices=["mluop"], help="mluop_gtest's verdict and seeds")
    parser.add_force()
    parser.add_running_flags(_TIMEOUT)
    flags = parser.read(arguments)
    config, target = configured(flags, [flags.test, *case_files(flags.paths)]), Path(flags.output)
    if target.suffix in SUFFIXES:
        check_replaceable(target, case_kind(flags.force))
    options = config.options
    if is_upstream_name(flags.test):
        options = replace(options, compat=True)
    elif not os.path.isfile(flags.test) and "/" in flags.test:
        options = replace(options, backends=(flags.test.rpartition("/")[2],))
    with closing(Workbench(options, schedule_of(flags, config, _TIMEOUT))) as bench:
        test = _find_test(bench, flags, default_paths(config.cases))
        bench.shrink_test(test, flags.seconds, target, flags.force)
    return 0


def _find_test(bench: Workbench, flags: argparse.Namespace, usual_paths: list[str]) -> Test:
    if os.path.isfile(flags.test):
        tests, _ = bench.executor.list_tests(case_files([flags.test]))
        if not tests:
            raise UsageError(f"{flags.test} has no test for {', '.join(bench.session.backends)}")
        with closing(bench.executor.run(tests)) as results:
            failing = (tests[index] for index, result in results if result.status == "failed")
            return next(failing, tests[0])
    op, case = split_name(flags.test)
    dialect = dialect_for(is_upstream_name(flags.test))
    if flags.paths:
        searches = [(case_files(flags.paths), "run")]
    else:
        searches = [(_files_in_last_run(flags.test), "run")]
        if case.startswith("guard_"):
            searches.append(([op], "guard"))
        searches.append((case_files(usual_paths), "run"))
    names = []
    for targets, task in searches:
        tests, _ = bench.executor.list_tests(targets, task)
        for test in dialect.named(tests):
            if flags.test in (test.name, f"{test.suite}.{test.case}"):
                return test
            if test.suite == op:
                names.append(test.name)
    raise UsageError(f"there is no test {flags.test}{suggestion(flags.test, names[:2000])}")


def _files_in_last_run(name: str) -> list[str]:
    with suppress(UsageError), closing(Journal.for_reading(STATE_FOLDER / "run.jsonl")) as journal:
        op = split_name(name)[0].partition("/")[0]
        files = {result.file for _, result in journal.results() if result.op == op}
        return sorted(filter(os.path.isfile, files))
    return []


def fuzz(arguments: list[str]) -> int:
    examples = [
        "softmax --plugin mine.py",
        "mutual_information_forward --backend native --count 500 --seed 7",
    ]
    parser = Parser(
        "fuzz", "Draw valid cases of an op, and save each distinct failure, shrunk.", examples
    )
    add = parser.add_argument
    add("op", metavar="OP")
    add(
        "--seconds",
        type=float,
        help="how long to search on each backend (20, unless --count is given)",
    )
    add("--count", type=int, metavar="N", help="how many cases to draw")
    add(
        "--seed",
        type=int,
        default=random.randrange(10**6),
        help="by default a new one, which is printed",
    )
    add(
        "--max-failures",
        type=int,
        default=3,
        metavar="N",
        help="stop at this many distinct failures (3)",
    )
    add(
        "--shrink-seconds",
        type=float,
        default=DEFAULT_SECONDS,
        metavar="SECONDS",
        help="for each failure",
    )
    add(
        "-o",
        "--output",
        default=DEFAULT_FOLDER,
        metavar="DIR",
        help=f"where failures go ({DEFAULT_FOLDER})",
    )
    parser.add_running_flags(_TIMEOUT)
    flags = parser.read(arguments)
    for flag, number in (("--count", flags.count), ("--max-failures", flags.max_failures)):
        if number is not None and number < 1:
            parser.error(f"{flag} takes a number from 1, not {number}")
    config, folder = configured(flags), Path(flags.output)
    check_writable(folder / "probe" if folder.exists() else folder, ANYTHING)
    seconds = flags.seconds
    if seconds is None:
        seconds = 20 if flags.count is None else math.inf
    budget = fuzzing.Budget(
        flags.seed, seconds, flags.count, flags.max_failures, flags.shrink_seconds
    )
    with closing(Workbench(config.options, schedule_of(flags, config, _TIMEOUT))) as bench:
        return fuzzing.fuzz(bench, flags.op, budget, folder)
