"""What a case file's tests are called, which op they run, and where their data is."""

import subprocess
import sys

import numpy as np
import pytest

import opcase
import toy  # noqa: F401

PLAIN = 'op_name: "affine"\n'
WITH_DATA = PLAIN + 'input { id: "x" shape { dims: [1, 2] } path: "data/x.bin" }\n'
VALUES = np.array([[3, 4]], "<f4")


def test_adjacent_strings_are_one_op_name(load):
    (case,) = load("op_name: \"sqrt\" # the gradient\n '_backward'")
    assert (case.op, list(case.spec)) == ("sqrt_backward", ["y", "dy", "dx"])


@pytest.mark.parametrize(
    ("field", "name"),
    [('name_template: "r{rows}"', "affine.case_r5"), ('name: "n"', "affine.case_n")],
)
def test_a_comment_does_not_rename_a_test(load, field, name):
    for comment in ("", "# somewhere"):
        assert [case.name for case in load(f"{PLAIN}{field} {comment}")] == [name]


@pytest.mark.parametrize("name", ["add", "exp", "log2", "relu", "selu", "rsqrt", "ifft", "softmin"])
def test_an_op_that_we_lack_is_not_a_typo_of_one_that_we_have(load, name):
    assert load(f'op_name: "{name}"')[0].run().status == "skipped"


@pytest.mark.parametrize(
    ("typo", "meant"),
    [
        ("Abs", "abs"),
        ("sqtr", "sqrt"),
        ("sofmax", "softmax"),
        ("softnax", "softmax"),
        ("layernorm", "layer_norm"),
        ("mutual_informaton_foward", "mutual_information_forward"),
    ],
)
def test_a_typo_in_an_op_name_fails(load, typo, meant):
    verdict = load(f'op_name: "{typo}"')[0].run()
    assert verdict.cause == "case" and f"did you mean {meant}?" in verdict.message


def variants(count):
    entry = 'variant {{ name: "v{0}" size {{ name: "rows" ints: {0} }} }}\n'
    return PLAIN + "".join(map(entry.format, range(1, count + 1)))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_variant_does_not_hold_a_copy_of_the_others(write, repo):
    code = f"""
import re, opcase, toy
cases = opcase.load({str(write("many.prototxt", variants(1200)))!r})
print(len(cases), cases[-1].spec["x"].shape[0])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    output = subprocess.check_output([sys.executable, "-c", code], cwd=repo / "tests")
    count, rows, kilobytes = map(int, output.split())
    assert (count, rows) == (1200, 1200)
    assert kilobytes < 150_000


def test_an_error_in_a_variant_has_its_own_line(load):
    text = """\
        op_name: "affine"
        input { id: "x" shape { dims: [1, 2] } }
        input { id: "bias" value_f: 1 }
        variant { name: "inherits" }
        variant { name: "changes"
          input { id: "x" value_f: 1 } }
        variant { name: "adds"
          size { name: "rwos" ints: 1 } }"""
    messages = [case.run("reference").message for case in load(text)]
    assert [message.partition(".prototxt:")[2][0] for message in messages] == ["3", "6", "8"]


def test_data_is_found_through_a_tree_of_links(write, tmp_path):
    write("source/data/x.bin", VALUES.tobytes())
    write("source/a.prototxt", WITH_DATA)
    (tmp_path / "runfiles/data").mkdir(parents=True)
    for name in ("a.prototxt", "data/x.bin"):
        (tmp_path / "runfiles" / name).symlink_to(tmp_path / "source" / name)
    (case,) = opcase.load(tmp_path / "runfiles")
    assert np.array_equal(case.inputs()["x"], VALUES)

    (tmp_path / "source/data/x.bin").rename(tmp_path / "private.bin")
    (tmp_path / "source/data/x.bin").symlink_to(tmp_path / "private.bin")
    with pytest.raises(opcase.CaseError, match="outside the case's folder"):
        opcase.load(tmp_path / "runfiles")[0].inputs()


def test_convert_takes_the_data_files_along(cli, write, tmp_path):
    write("old/data/x.bin", VALUES.tobytes())
    write("old/a.prototxt", WITH_DATA)
    assert cli("convert", "old/a.prototxt", "new/a.pb").code == 0
    assert np.array_equal(opcase.load(tmp_path / "new")[0].inputs()["x"], VALUES)

    theirs = write("taken/data/x.bin", b"another")
    run = cli("convert", "old/a.prototxt", "taken/a.pb")
    assert run.code == 2 and "x.bin exists" in run.out
    assert theirs.read_bytes() == b"another" and not (tmp_path / "taken/a.pb").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "gbk"])
def test_a_case_is_read_in_any_encoding(load, encoding):
    text = '# 注释\r\nop_name: "affine"\rsize { name: "rows" ints: 9 }\x1a'
    assert load(text.encode(encoding))[0].spec["x"].shape[0] == 9
