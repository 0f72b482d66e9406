import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest


@dataclass
class Run:
    """A finished `opcase` command. `tests` has the JSON report's entries, by full name."""

    code: int
    out: str
    tests: dict

    def named(self, status):
        return sorted(name for name, test in self.tests.items() if status_of(test) == status)

    @property
    def passed(self):
        return self.named("passed")

    @property
    def failed(self):
        return self.named("failed")

    @property
    def skipped(self):
        return self.named("skipped")

    @property
    def failures(self):
        return {name: self.tests[name]["failures"][0]["failure"] for name in self.failed}


def status_of(test):
    if test.get("failures"):
        return "failed"
    return {"COMPLETED": "passed", "SKIPPED": "skipped"}.get(test.get("result"), "notrun")


@pytest.fixture(scope="session")
def repo():
    return Path(__file__).parent.parent


@pytest.fixture(scope="session")
def shared():
    """The folder of outside cases and facts."""
    folder = os.environ.get("OPCASE_SHARED", "")
    if not folder or not Path(folder, "cases").is_dir():
        pytest.skip("OPCASE_SHARED does not name the folder of outside cases")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def executable():
    return str(Path(sys.executable).with_name("opcase"))


@pytest.fixture
def cli(tmp_path, executable):
    """Runs the installed command in the test's own folder."""

    def run(*arguments, cwd=tmp_path, env=None, timeout=600):
        arguments = [str(argument) for argument in arguments]
        report = tmp_path / "cli-report.json"
        report.unlink(missing_ok=True)
        reports = arguments[:1] in (["run"], ["guards"], ["audit"], ["bench"], ["check"])
        if reports and not any(argument.startswith("--gtest_output") for argument in arguments):
            arguments.append(f"--gtest_output=json:{report}")
        done = subprocess.run(
            [executable, *arguments],
            cwd=cwd,
            env={**os.environ, **(env or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
        )
        suites = json.loads(report.read_text())["testsuites"] if report.exists() else []
        tests = {f"{s['name']}.{t['name']}": t for s in suites for t in s["testsuite"]}
        return Run(done.returncode, done.stdout, tests)

    return run
