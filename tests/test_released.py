"""Saved files and compiled kernels of every release keep working. released/ has what those made."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from released import listing

RELEASED = Path(__file__).with_name("released")


@pytest.fixture
def saved(tmp_path):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    return tmp_path


def test_no_field_number_or_c_layout_has_changed():
    pinned = (RELEASED / "surface.txt").read_text().splitlines()
    assert set(pinned) - set(listing.surface()) == set()


def test_short_cases_keep_their_data():
    lines = (RELEASED / "short_cases.txt").read_text().splitlines()
    pinned = {text: digest for digest, _, text in (line.partition(" ") for line in lines)}
    assert {text: listing.digest_of(text) for text in pinned} == pinned


def json_fields(path):
    root = json.loads(path.read_text())
    (suite,) = root["testsuites"]
    tests = {(test["name"], key) for test in suite["testsuite"] for key in test}
    return {*root, *(("suite", key) for key in suite), *tests}


def xml_fields(path):
    elements = ElementTree.parse(path).iter()
    return {(each.tag, each.get("name"), key) for each in elements for key in each.attrib}


def test_reports_keep_their_fields(cli, saved):
    reports = ["--gtest_output=json:new.json", "--gtest_output=xml:new.xml"]
    assert cli("run", "sizes.prototxt", "--plugin=plugin.py", *reports).code == 1
    assert json_fields(saved / "report.json") <= json_fields(saved / "new.json")
    assert xml_fields(saved / "report.xml") <= xml_fields(saved / "new.xml")


def test_a_saved_journal_opens_whole(cli, saved):
    def tests_in(report):
        tests = json.loads((saved / report).read_text())["testsuites"][0]["testsuite"]
        return {test["name"]: test | {"timestamp": ""} for test in tests}

    run = cli("report", "journal.jsonl", "--gtest_output=json:new.json", "--html=page.html")
    assert run.code == 1 and "Incomplete" not in run.out
    assert tests_in("new.json") == tests_in("report.json")
    page = (saved / "page.html").read_text()
    assert "655655665666556566666656656555666" in page, "the heat map"
    assert "ints: [3, 33]" in page, "the case's text"
    flags = ["sizes.prototxt", "--plugin=plugin.py", "--journal=journal.jsonl"]
    assert list(cli("run", *flags, "--failed").tests) == ["sqrt.sizes_dims_33/wrong"]


def test_a_saved_baseline_is_compared_with(cli, saved, write):
    slow = """
        import time, numpy, opcase
        opcase.kernel("sqrt", "numpy")(lambda x: time.sleep(0.03) or numpy.sqrt(x))
    """
    flags = ["--plugin", write("slow.py", slow), "--seconds=0", "--baseline=baseline.json"]
    run = cli("bench", "sizes.prototxt", *flags)
    assert [test["cause"] for test in run.tests.values()] == ["slowdown", "slowdown"]


def test_a_saved_binary_case_opens_whole(cli, saved):
    run = cli("run", "convolution.pb", "--tag=saved")
    assert (run.code, len(run.passed)) == (0, 4)
    assert cli("convert", "convolution.pb", "text.prototxt").code == 0
    assert cli("convert", "text.prototxt", "again.pb").code == 0
    assert (saved / "again.pb").read_bytes() == (saved / "convolution.pb").read_bytes()
    assert "pad_mode: PAD_SAME" in (saved / "text.prototxt").read_text()


@pytest.fixture
def at_4f5e899(saved):
    return saved / "4f5e899"


def test_the_shards_of_4f5e899_open_whole(cli, at_4f5e899):
    def tests_in(report):
        tests = json.loads((at_4f5e899 / report).read_text())["testsuites"][0]["testsuite"]
        return {test["name"]: test | {"timestamp": ""} for test in tests}

    run = cli("report", "0.jsonl", "1.jsonl", "--gtest_output=json:new.json", cwd=at_4f5e899)
    assert run.code == 1 and "Incomplete" not in run.out
    assert tests_in("new.json") == tests_in("report.json")
    assert tests_in("new.json")["sizes_dims_40000/wrong"]["reruns"] == "left out"


def test_a_journal_of_4f5e899_is_resumed_without_losing_its_failure(cli, at_4f5e899):
    flags = ["sizes.prototxt", "--plugin=plugin.py", "--journal=1.jsonl", "--resume"]
    assert cli("run", *flags, "-k", "dims_40000", cwd=at_4f5e899).code == 0
    assert "dims_33/wrong" in cli("report", "1.jsonl", cwd=at_4f5e899).out


def test_the_outputs_of_4f5e899_are_known_as_earlier_outputs(cli, at_4f5e899):
    outputs = [f"--gtest_output={kind}:report.{kind}" for kind in ("xml", "json", "md")]
    flags = ["--seconds=0", "--baseline=baseline.json", "--save=baseline.json", "-k", "dims_33"]
    run = cli("bench", "sizes.prototxt", *outputs, *flags, cwd=at_4f5e899)
    assert run.code in (0, 1) and "no timing" not in run.out, run.out


def test_a_call_that_4f5e899_saved_still_fails(cli, at_4f5e899):
    run = cli("run", "row_sum.prototxt", "--plugin=row_sum_plugin.py", cwd=at_4f5e899)
    assert [test["cause"] for test in run.tests.values()] == ["values"]
