"""An output replaces an earlier output of its kind, and nothing else."""

import os

import numpy as np
import pytest

import opcase

SQRT = 'op_name: "sqrt"\n'
THEIRS = {
    "mine.py": "import opcase\n",
    "pyproject.toml": '[project]\nname = "mine"\n',
    "notes.md": "## opcase: what we found\n",
    "base.json": '{\n "opcase_baseline": 1, "timings": {}}',
    "night.jsonl": '{"opcase_journal":1,"tests":0}\n',
    "data.bin": "\x01\x02",
}


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (["run", "--html={}"], "mine.py"),
        (["run", "--gtest_output=xml:{}"], "pyproject.toml"),
        (["run", "--gtest_output=md:{}"], "notes.md"),
        (["run", "--gtest_output=json:{}"], "base.json"),
        (["run", "--gtest_list_tests", "--gtest_output=json:{}"], "night.jsonl"),
        (["run", "--journal={}"], "base.json"),
        (["bench", "--save={}"], "night.jsonl"),
        (["report", "night.jsonl", "--gtest_output=xml:{}"], "data.bin"),
        (["ops", "--manual={}"], "notes.md"),
        (["new", "sqrt", "{}", "--force"], "mine.py"),
    ],
    ids=lambda each: each if isinstance(each, str) else " ".join(each),
)
def test_another_file_is_not_replaced(cli, write, arguments, name):
    write("cases/a.prototxt", SQRT)
    files = {each: write(each, text) for each, text in THEIRS.items()}
    run = cli(*(argument.format(name) for argument in arguments))
    assert run.code == 2 and name in run.out
    assert {each: path.read_text() for each, path in files.items()} == THEIRS


def test_nor_through_a_link_or_a_variable(cli, write, tmp_path):
    case = write("cases/a.prototxt", SQRT)
    os.symlink(case, tmp_path / "link.html")
    assert cli("run", "--html=link.html").code == 2
    for variable in ("XML_OUTPUT_FILE", "TEST_PREMATURE_EXIT_FILE", "GTEST_SHARD_STATUS_FILE"):
        cli("--gtest_brief", env={variable: str(case)})
        assert case.read_text() == SQRT, variable


def test_each_output_replaces_its_own_kind_and_an_empty_file(cli, write):
    write("cases/a.prototxt", SQRT)
    kinds = ("xml", "json", "html", "md")
    flags = [f"--gtest_output={kind}:{write(f'out.{kind}', '')}" for kind in kinds]
    assert cli("run", "--gtest_list_tests", *flags).code == 0
    for _ in range(2):
        assert cli("bench", "--seconds=0", "--save=b.json", "--journal=j.jsonl", *flags).code == 0
        assert cli("ops", "sqrt", "--manual=ops.md").code == 0


def test_one_new_file_for_two_outputs(cli, write):
    write("cases/a.prototxt", SQRT)
    run = cli("run", "--journal=out", "--html=./out")
    assert run.code == 2 and "named for two outputs" in run.out


def test_the_journal_of_a_run_is_not_given_to_another_command(cli, write):
    write("cases/a.prototxt", SQRT)
    assert cli("run", "--journal=j.jsonl").code == 0
    run = cli("check", "--journal=j.jsonl")
    assert run.code == 2 and "the journal of another command (run)" in run.out


def test_a_dump_leaves_another_file_of_its_name(cli, write):
    write("cases/a.prototxt", SQRT)
    write("mine.py", 'import opcase\nopcase.kernel("sqrt", "mine")(lambda x: x + 9)')
    theirs = write("dump/sqrt_a_mine/input_x.npy", "notes")
    run = cli("run", "--plugin=mine.py", "--dump=dump")
    assert run.code == 1 and "were not saved" in run.out and theirs.read_text() == "notes"


@pytest.mark.parametrize("suffix", [".prototxt", ".pb"])
def test_a_saved_case_replaces_only_a_saved_case(write, tmp_path, suffix):
    saved, theirs = tmp_path / f"saved{suffix}", write(f"theirs{suffix}", SQRT)
    for size in (3, 5):
        opcase.make_case("sqrt", x=np.ones(size, "f4")).save(saved)
    (case,) = opcase.load(saved)
    assert case.spec["x"].shape == (5,)
    with pytest.raises(opcase.UsageError, match="is not replaced"):
        case.save(theirs)
    assert theirs.read_text() == SQRT
