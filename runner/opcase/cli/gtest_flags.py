"""GoogleTest's flags and variables, whose syntax argparse cannot express."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from opcase.commands.selection import MOST_SEED, Selection
from opcase.errors import UsageError, suggestion
from opcase.files import read_lines
from opcase.report.console import Style
from opcase.writing import cannot_write

PREFIX = "--gtest_"
_DEFAULTS: dict[str, Any] = {
    "filter": "*",
    "list_tests": False,
    "also_run_disabled_tests": False,
    "shard_index": -1,
    "total_shards": -1,
    "fail_if_no_test_linked": False,
    "fail_if_no_test_selected": False,
    "repeat": 1,
    "shuffle": False,
    "random_seed": 0,
    "fail_fast": False,
    "output": "",
    "color": "auto",
    "brief": False,
    "print_time": True,
}
# These are about C++ and death tests. They are accepted, so that scripts keep working.
_IDLE: dict[str, Any] = {
    "recreate_environments_when_repeating": False,
    "print_utf8": True,
    "stack_trace_depth": 100,
    "stream_result_to": "",
    "break_on_failure": False,
    "throw_on_failure": False,
    "catch_exceptions": True,
    "install_failure_signal_handler": False,
    "death_test_style": "",
    "death_test_use_fork": False,
}
_FALLBACKS = {"filter": "TESTBRIDGE_TEST_ONLY", "fail_fast": "TESTBRIDGE_TEST_RUNNER_FAIL_FAST"}

HELP = """\
GoogleTest's flags (GTEST_NAME in the environment sets a default):
  --gtest_filter=POSITIVE[-NEGATIVE]   patterns with * and ?, separated by colons
  --gtest_list_tests                   list the tests instead of running them
  --gtest_output=KIND[:PATH]           write a report: xml, json, html or md; may be repeated
  --gtest_repeat=N  --gtest_shuffle  --gtest_random_seed=N  --gtest_fail_fast
  --gtest_brief  --gtest_color=yes|no|auto  --gtest_print_time=0
  --gtest_also_run_disabled_tests  --gtest_flagfile=FILE
  --gtest_total_shards=N --gtest_shard_index=I
"""


def with_flag_files(arguments: Sequence[str], open_files: tuple[str, ...] = ()) -> Iterator[str]:
    for argument in arguments:
        flag, _, path = argument.partition("=")
        if flag != f"{PREFIX}flagfile":
            yield argument
        elif os.path.realpath(path) in open_files:
            raise UsageError(f"the flag file {path} includes itself")
        else:
            lines = [_unquoted(line) for line in read_lines(path, "flag file")]
            yield from with_flag_files(lines, (*open_files, os.path.realpath(path)))


def _unquoted(line: str) -> str:
    flag, equals, value = line.partition("=")
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"
    return flag + equals + (value[1:-1] if is_quoted else value)


class GtestFlags:
    """GoogleTest's settings from the environment and the arguments; `rest` has the others."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self.values = _DEFAULTS | _IDLE
        self._read_environment()
        self.outputs: list[str] = []
        self.rest: list[str] = []
        if inherited := os.environ.get("GTEST_FLAGFILE"):
            arguments = [f"{PREFIX}flagfile={inherited}", *arguments]
        remaining = with_flag_files(arguments)
        for argument in remaining:
            if not argument.startswith(PREFIX):
                self.rest.append(argument)
                continue
            name, equals, text = argument.removeprefix(PREFIX).partition("=")
            if name not in self.values:
                known = [PREFIX + flag for flag in (*self.values, "flagfile")]
                raise UsageError(f"unknown flag {PREFIX}{name}{suggestion(PREFIX + name, known)}")
            if isinstance(self.values[name], bool):
                self.values[name] = not text.startswith(("0", "f", "F"))
                continue
            if not equals and not (text := next(remaining, "")):
                raise UsageError(f"{argument} needs a value")
            self._set(name, text, PREFIX + name)
            if name == "output" and text:
                self.outputs.append(text)
        if not self.outputs and self.values["output"]:
            self.outputs.append(self.values["output"])

    def _read_environment(self) -> None:
        if os.environ.get("XML_OUTPUT_FILE"):
            self.values["output"] = f"xml:{os.environ['XML_OUTPUT_FILE']}"
        for name in self.values.keys() - {"list_tests"}:
            for variable in (_FALLBACKS.get(name, ""), f"GTEST_{name.upper()}"):
                if (text := os.environ.get(variable)) is None:
                    continue
                if isinstance(self.values[name], bool):
                    self.values[name] = text != "0"
                else:
                    self._set(name, text, variable)

    def _set(self, name: str, text: str, source: str) -> None:
        try:
            self.values[name] = type(self.values[name])(text)
        except ValueError:
            raise UsageError(f"{source} must be an integer, not {text!r}") from None

    def selection(self, files_per_op: int, keywords: str) -> Selection:
        values = self.values
        index, total = values["shard_index"], values["total_shards"]
        if status_file := os.environ.get("GTEST_SHARD_STATUS_FILE"):
            try:
                Path(status_file).touch()
            except OSError as error:
                raise cannot_write(status_file, error) from None
        if (index, total) != (-1, -1) and not 0 <= index < total:
            raise UsageError(
                "sharding needs 0 <= GTEST_SHARD_INDEX < GTEST_TOTAL_SHARDS, but they are "
                + " and ".join(
                    "unset" if number == -1 else str(number) for number in (index, total)
                )
            )
        seed = values["random_seed"] or time.time_ns() // 1_000_000
        return Selection(
            values["filter"],
            values["also_run_disabled_tests"],
            max(index, 0),
            max(total, 1),
            values["shuffle"],
            (seed - 1) % 2**32 % MOST_SEED + 1,
            files_per_op,
            keywords,
        )

    def style(self, verbose: bool) -> Style:
        values = self.values
        is_terminal = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
        choice = values["color"].lower()
        wanted = is_terminal and not os.environ.get("NO_COLOR")
        color = wanted if choice == "auto" else choice in ("yes", "true", "t", "1")
        return Style(color, values["brief"], values["print_time"], is_terminal, verbose)
