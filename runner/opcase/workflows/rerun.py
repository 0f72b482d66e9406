"""The command that runs one test again."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import fields

from opcase.options import Limits, Options
from opcase.records import Test
from opcase.schedule.executor import Schedule


class RerunCommands:
    def __init__(
        self,
        options: Options,
        timeout: float,
        files: Sequence[str] = (),
        tests: Sequence[Test] = (),
    ) -> None:
        """`files` and `tests` are all those of the run, before any filter."""
        self._options, self._files = options, files
        self._op_of = {test.file: test.suite for test in tests}
        self._flags = _flags(options) + [f"--timeout={timeout:g}"] * (timeout != Schedule.timeout)
        self._by_stem = defaultdict(list)
        for file in files:
            self._by_stem[_stem(file)].append(file)

    def _namesakes(self, test: Test) -> list[str]:
        """An op's files with one stem decide each other's test names, so they go together."""
        files = self._by_stem[_stem(test.file)]
        return [file for file in files if self._op_of.get(file, test.suite) == test.suite]

    def for_file(self, file: str, backend: str) -> str:
        return shlex.join(["opcase", "run", file, f"--backend={backend}", *self._flags])

    def command(self, test: Test) -> str:
        if test.task == "guard":
            words = ["guards", test.suite]
        else:
            files = self._files if test.alias else self._namesakes(test)
            folder = os.path.commonpath([os.path.abspath(file) for file in files or ["."]])
            named = files if len(files) <= 8 else [os.path.relpath(folder)]
            words = [test.task, *(f"./{file}" if file.startswith("-") else file for file in named)]
        # mluop_gtest's names count the tests of every backend.
        backends = [test.backend] if test.backend and not test.alias else self._options.backends
        words += [f"--backend={backend}" for backend in backends]
        return shlex.join(["opcase", *words, *self._flags, f"--gtest_filter={test.name}"])


def _stem(file: str) -> str:
    return re.sub(r"\W", "_", os.path.splitext(os.path.basename(file))[0])


def _flags(options: Options) -> list[str]:
    repeated = {
        "plugin": options.plugins,
        "library": options.libraries,
        "proto": options.protos,
        "no-check": sorted(options.unchecked),
    }
    flags = [f"--{flag}={value}" for flag, values in repeated.items() for value in values]
    for switch in ("fail_on_weak", "fail_on_skip", "allow_outside_paths"):
        flags += [f"--{switch.replace('_', '-')}"] * getattr(options, switch)
    flags += ["--compat=mluop"] * options.compat
    flags += [f"--device={options.device}"] * (options.device != "cpu")
    usual = Limits()
    for limit in fields(Limits):
        if (value := getattr(options.limits, limit.name)) != getattr(usual, limit.name):
            flags.append(f"--max-{limit.name.replace('_', '-')}={value}")
    return flags
