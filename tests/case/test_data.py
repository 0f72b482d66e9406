"""Every data source and dtype, through the toy op that returns its input."""

import io
import struct

import numpy as np
import pytest
import zstandard

import opcase
from opcase.arrays.dtypes import TO_SCHEMA, widened
from toy import EVERY_DTYPE


@pytest.fixture
def read(load):
    def values(dtype, shape, data):
        tensor = f'id: "x" dtype: DTYPE_{dtype} shape {{ {shape} }} {data}'
        (case,) = load(f'op_name: "identity"\ninput {{ {tensor} }}')
        return case.inputs()["x"]

    return values


@pytest.mark.parametrize(
    ("dtype", "data", "expected"),
    [
        ("FLOAT", "value_f: [1.5, -inf]", [1.5, -np.inf]),
        ("FLOAT", 'value_h: ["3fc00000", "0"]', [1.5, 0]),
        ("FLOAT", 'value_h: ["0x3FC00000", "80000000"] value_f: [7, 7]', [1.5, 0]),
        ("FLOAT", "value_i: [1069547520, -1082130432]", [1.5, -1]),
        ("DOUBLE", "value_f: [0.1, 2]", [np.float32(0.1), 2]),
        ("DOUBLE", "value_l: [4609434218613702656, 0]", [1.5, 0]),
        ("DOUBLE", 'value_h: ["3fb999999999999a", "1"]', [0.1, 5e-324]),
        ("HALF", "value_i: [15872, -17408]", [1.5, -1]),
        ("HALF", "value_f: [70000, 1e-10]", [65504, 2.0**-24]),
        ("HALF", "value_f: [65530, -1.4901161193847656e-07]", [np.inf, -3 * 2.0**-24]),
        ("BFLOAT16", "value_ui: [16320, 49024]", [1.5, -1]),
        ("BFLOAT16", 'value_h: ["3fc0", "0"]', [1.5, 0]),
        ("FLOAT8_E4M3FN", "value_ui: [60, 126]", [1.5, 448]),
        ("FLOAT8_E5M2", 'value_h: ["3e", "7c"]', [1.5, np.inf]),
        ("FLOAT8_E8M0FNU", "value_i: [127, 129]", [1, 4]),
        ("COMPLEX_FLOAT", "value_f: [1, 2, 3, 4]", [1 + 2j, 3 + 4j]),
        ("COMPLEX_HALF", 'value_h: ["3c00", "4000", "0", "bc00"]', [1 + 2j, -1j]),
        ("INT8", "value_l: [-128, 127]", [-128, 127]),
        ("INT64", "value_l: [9007199254740993, -1]", [2**53 + 1, -1]),
        ("UINT64", "value_ul: [18446744073709551615, 0]", [2**64 - 1, 0]),
        ("BOOL", "value_i: [0, 2]", [False, True]),
    ],
)
def test_inline_values(read, dtype, data, expected):
    assert widened(read(dtype, "dims: 2", data)).tolist() == expected


@pytest.mark.parametrize(
    ("dtype", "shape", "data", "words"),
    [
        ("INT32", "dims: 1", "value_l: 4294967296", "4294967296 does not fit int32"),
        ("INT32", "dims: 1", "value_f: 1", "value_f cannot hold int32"),
        ("DOUBLE", "dims: 1", "value_i: 1", "value_i cannot hold float64"),
        ("HALF", "dims: 1", 'value_h: "3f800000"', "4 digits"),
        ("FLOAT", "dims: 2", 'value_h: ["", "1"]', "not a hexadecimal"),
        ("FLOAT", "dims: 2", "value_f: [1, 2, 3]", "3 values, but its shape needs 2"),
        ("COMPLEX_FLOAT", "dims: 2", "value_f: [1, 2]", "2 values, but its shape needs 4"),
        ("FLOAT", "dims: [2, 2] dim_stride: 1", "", "2 dims but 1 stride"),
        ("INT31", "dims: 1", "", "quantised"),
        ("INT4X2", "dims: 1", "", "quantised"),
        ("FLOAT", "dims: 1", "random_data { distribution: BINOMIAL }", "BINOMIAL cannot be drawn"),
        ("FLOAT", "dims: 1", "random_data { sigma: 3 }", "GAUSSIAN"),
    ],
)
def test_bad_data_names_its_cause_and_line(read, dtype, shape, data, words):
    with pytest.raises(opcase.CaseError, match=f"case.prototxt:2: .*{words}"):
        read(dtype, shape, data)


def test_input_data_is_the_storage(read):
    x = read("FLOAT", "dims: [2, 2] dim_stride: [1, 3]", "value_f: [1, 2, 99, 3, 4]")
    assert (x.tolist(), x.strides) == ([[1, 3], [2, 4]], (4, 12))
    broadcast = read("FLOAT", "dims: [2, 2] dim_stride: [0, 1]", "value_f: [1, 2]")
    assert broadcast.tolist() == [[1, 2], [1, 2]]


def test_scalars_and_empty_tensors(read):
    assert read("FLOAT", "", "value_f: 3").shape == ()
    assert read("FLOAT", "dims: [3, 0]", "").shape == (3, 0)


@pytest.mark.parametrize("dtype", EVERY_DTYPE)
def test_every_dtype_is_drawn_and_judged(judge, dtype):
    text = f'op_name: "identity" input {{ id: "x" dtype: {TO_SCHEMA[dtype]} }}'
    assert judge(text, lambda x: x.copy())
    assert judge(text, lambda x: x[::-1].copy()).cause == "values"
    assert judge(text, lambda x, *, out: None).cause == "values"


def npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def pzstd(*pieces):
    frames = [zstandard.compress(piece) for piece in pieces]
    return b"".join(struct.pack("<III", 0x184D2A50, 4, len(frame)) + frame for frame in frames)


SIX = np.arange(6, dtype="<f4").reshape(2, 3)
RAW = SIX.tobytes()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.bin", RAW),
        ("sub/x.zst", zstandard.compress(RAW)),
        ("x.zst", pzstd(RAW[:10], RAW[10:])),
        ("x.npy", npy(SIX)),
        ("x.npy", npy(np.asfortranarray(SIX.astype(">f4")))),
    ],
)
def test_data_files(read, write, name, content):
    write(name, content)
    assert read("FLOAT", "dims: [2, 3]", f'path: "{name}"').tolist() == SIX.tolist()


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("x.bin", RAW * 2, "48 bytes, but 24"),
        ("x.zst", zstandard.compress(RAW[:8]), "8 bytes, but 24"),
        ("x.zst", zstandard.compress(bytes(10**7)), "more than 24"),
        ("x.zst", RAW, "not valid Zstandard"),
        ("x.npy", npy(SIX.astype(float)), "float64, but the tensor is float32"),
        ("x.npy", npy(SIX.T), r"\[3, 2\], but \[2, 3\]"),
        ("x.npy", npy(np.array([{}] * 6)), "not a .npy file of numbers"),
        ("x.npy", npy(SIX)[:-4], "not a .npy file of numbers"),
    ],
)
def test_bad_data_files(read, write, name, content, words):
    write(name, content)
    with pytest.raises(opcase.CaseError, match=words):
        read("FLOAT", "dims: [2, 3]", f'path: "{name}"')


def test_a_data_path_stays_in_the_cases_folder(cli, write, toy_plugin, tmp_path):
    outside = write("x.bin", RAW)
    for name, path in {"above": "../x.bin", "linked": "link.bin", "absolute": outside}.items():
        tensor = f'id: "x" shape {{ dims: [2, 3] }} path: "{path}"'
        write(f"cases/{name}.prototxt", f'op_name: "affine" input {{ {tensor} }}')
    (tmp_path / "cases/link.bin").symlink_to(outside)
    failures = cli("run", toy_plugin).failures.values()
    assert ["outside the case's folder" in failure for failure in failures] == [True] * 3
    assert len(cli("run", toy_plugin, "--allow-outside-paths").passed) == 3


def test_tensors_bind_by_position_and_null_is_absent(load):
    def tensor(name, dims, values):
        return f'input {{ id: "{name}" shape {{ dims: {dims} }} dtype: DTYPE_FLOAT {values} }}\n'

    head = 'op_name: "affine"\n'
    x, bias = tensor("bias", [1, 2], "value_f: [1, 2]"), tensor("x", [2], "value_f: [10, 20]")
    assert load(head + x + bias)[0].expected()["y"].tolist() == [[12, 24]]
    assert load(head + x + tensor("NULL", [9], ""))[0].expected()["y"].tolist() == [[2, 4]]
    with pytest.raises(opcase.CaseError, match="lists 3 inputs, but the op has 2"):
        load(head + x + bias + bias)[0].inputs()


@pytest.mark.parametrize(
    ("baseline", "stored_wins"),
    [
        ("", True),
        ("device: GPU", True),
        ("device: CPU", False),
        ("test_param { baseline_device: CPU }", False),
    ],
)
def test_stored_outputs_are_used_unless_the_baseline_is_cpu(load, baseline, stored_wins):
    (case,) = load(f"""op_name: "identity" {baseline}
        input {{ id: "x" shape {{ dims: 1 }} value_f: 1 }} output {{ id: "y" value_f: 5 }}""")
    assert case.expected()["y"].tolist() == [5 if stored_wins else 1]
    assert bool(case.run("reference")) != stored_wins
