"""The same tests in a real GoogleTest binary and in opcase, given the same flags."""

import json
import os
import re
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opcase.commands.selection import matcher

SUITES = {"affine": ["a", "b", "c", "skips"], "stunt": ["DISABLED_off", "d", "fails", "g", "h"]}
SOURCE = """
#include <gtest/gtest.h>
struct Body : testing::Test {
  std::string name;
  void TestBody() override {
    if (name == "fails") ADD_FAILURE();
    if (name == "skips") GTEST_SKIP();
  }
};
void add(const char *suite, std::string name) {
  testing::RegisterTest(suite, (name + "/toy").c_str(), nullptr, nullptr, __FILE__, __LINE__,
                        [=]() -> Body * { auto body = new Body; body->name = name; return body; });
}
int main(int count, char **arguments) {
  testing::InitGoogleTest(&count, arguments);
  %s
  return RUN_ALL_TESTS();
}
"""


@pytest.fixture(scope="module")
def gtest(tmp_path_factory):
    if not Path("/usr/include/gtest/gtest.h").exists():
        pytest.skip("GoogleTest is not installed")
    program = tmp_path_factory.mktemp("gtest") / "program"
    added = "".join(
        f'add("{suite}", "{name}");' for suite, names in SUITES.items() for name in names
    )
    command = ["g++", "-xc++", "-", "-o", program, "-lgtest", "-pthread"]
    subprocess.run(command, input=SOURCE % added, text=True, check=True)
    return program


@pytest.fixture
def project(write, repo):
    extra = {"fails": 'param { name: "act" strings: "wrong" }', "skips": 'setting { skip: "no" }'}
    for suite, names in SUITES.items():
        for name in names:
            write(f"cases/{name}.prototxt", f'op_name: "{suite}" {extra.get(name, "")}')
    write("pyproject.toml", f'[tool.opcase]\nplugins = ["{repo}/tests/toy.py"]')
    write("flags.txt", "--gtest_filter=affine.*\n--gtest_repeat=2\n")


@pytest.fixture
def both(gtest, project, cli, tmp_path):
    def run(*flags, env=None):
        real = subprocess.run(
            [gtest, *flags],
            cwd=tmp_path,
            env={**os.environ, **(env or {})},
            capture_output=True,
            text=True,
        )
        reports = {path.suffix: path.read_text() for path in tmp_path.glob("test_detail.*")}
        return real, cli(*flags, env=env), reports

    return run


def frame(output):
    """gtest's own lines, without times. Disabled tests are announced at another point."""
    wanted = (
        r"(\x1b\S*?m)?(\[(?! DISABLED)|Note: (Google|This|Random)|Repeating| \d FAILED|  YOU HAVE)"
    )
    return [
        re.sub(r"\d+ ms", "T ms", line) for line in output.splitlines() if re.match(wanted, line)
    ]


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        ("", {}),
        ("--gtest_filter=*.?/toy:stunt.f*-*.b/*:*.g*", {}),
        ("--gtest_filter=-stunt.* --gtest_print_time=0", {}),
        ("--gtest_also_run_disabled_tests --gtest_color=yes", {}),
        ("--gtest_brief", {}),
        ("--gtest_fail_fast", {}),
        (
            (
                "--gtest_shuffle --gtest_random_seed=100006 "
                "--gtest_also_run_disabled_tests --gtest_repeat=2"
            ),
            {},
        ),
        ("--gtest_flagfile=flags.txt", {}),
        ("", {"GTEST_TOTAL_SHARDS": "3", "GTEST_SHARD_INDEX": "0"}),
        ("--gtest_filter=affine.*", {"GTEST_FILTER": "stunt.*", "GTEST_BRIEF": "1"}),
    ],
)
def test_console_and_exit_status(both, flags, env):
    real, ours, _ = both(*flags.split(), env=env)
    got, expected = frame(ours.out), frame(real.stdout)
    # GoogleTest's releases differ on whether each iteration sets up the global environment.
    if any(line.startswith("Repeating") for line in expected):
        got, expected = ([x for x in lines if "Global" not in x] for lines in (got, expected))
    assert got == expected
    assert ours.code == real.returncode


def test_listing(both):
    real, ours, _ = both("--gtest_list_tests", "--gtest_filter=-*.b/*")
    assert (ours.out, ours.code) == (real.stdout, 0)


def test_xml_has_gtests_structure(both, tmp_path):
    real = ElementTree.fromstring(both("--gtest_output=xml")[2][".xml"])
    ours = ElementTree.parse(tmp_path / "test_detail.xml").getroot()

    def outline(root):
        varying = ("time", "timestamp", "file", "line", "message")
        return [
            (node.tag, {key: key in varying or value for key, value in node.items()})
            for node in root.iter()
            if not node.tag.startswith("propert")
        ]

    assert outline(ours) == outline(real)


def test_json_has_gtests_structure(both, tmp_path):
    def assert_holds(ours, real):
        for key, value in real.items():
            if isinstance(value, list):
                for pair in zip(ours[key], value, strict=True):
                    assert_holds(*pair)
            elif key in ("time", "timestamp", "file", "line", "failure"):
                assert type(ours[key]) is type(value)
            else:
                assert ours[key] == value

    real = json.loads(both("--gtest_output=json")[2][".json"])
    assert_holds(json.loads((tmp_path / "test_detail.json").read_text()), real)


def test_shards(cli, project, tmp_path):
    shard = {
        "GTEST_TOTAL_SHARDS": "50",
        "GTEST_SHARD_INDEX": "49",
        "GTEST_SHARD_STATUS_FILE": "status",
    }
    assert cli("run", env=shard).code == 0
    assert (tmp_path / "status").read_text() == ""
    assert cli("run", "--gtest_fail_if_no_test_selected", env=shard).code == 1
    assert cli("run", env={"GTEST_SHARD_INDEX": "1"}).code == 2


def test_ctest_discovers_and_runs_the_tests(project, write, executable, tmp_path):
    # gtest_discover_tests needs a target that CMake builds, so a launcher stands in for one.
    write(
        "launch.c",
        f'#include <unistd.h>\nint main(int n, char **v) {{ return execv("{executable}", v); }}',
    )
    write(
        "CMakeLists.txt",
        """
        cmake_minimum_required(VERSION 3.18)
        project(kernels C)
        enable_testing()
        include(GoogleTest)
        add_executable(launch launch.c)
        gtest_discover_tests(launch WORKING_DIRECTORY ${CMAKE_SOURCE_DIR} DISCOVERY_TIMEOUT 120)
        """,
    )
    subprocess.run("cmake -B build . && cmake --build build", shell=True, cwd=tmp_path, check=True)
    done = subprocess.run(["ctest", "-j2"], cwd=tmp_path / "build", capture_output=True, text=True)
    assert done.stdout.count(" Passed ") == 6
    for line in (
        "stunt.fails/toy (Failed)",
        "affine.skips/toy (Skipped)",
        "stunt.off/toy (Disabled)",
    ):
        assert line in done.stdout


def matches(pattern, name):
    if not pattern:
        return not name
    if pattern[0] == "*":
        return any(matches(pattern[1:], name[skip:]) for skip in range(len(name) + 1))
    return bool(name) and pattern[0] in ("?", name[0]) and matches(pattern[1:], name[1:])


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(st.text("ab.*?:-[]!\\", max_size=8), st.text("ab.[]", min_size=1, max_size=4))
def test_filters_follow_the_rules(text, name):
    positive, dash, negative = text.partition("-")
    wanted = any(matches(p, name) for p in (positive or "*" * bool(dash)).split(":"))
    assert matcher(text)(name) == (
        wanted and not any(matches(p, name) for p in negative.split(":"))
    )
