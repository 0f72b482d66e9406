"""Logical axes against storage, by the figures of TensorFlow's mkl_util tests and of oneDNN."""

import json

import numpy as np
import pytest

from opcase import TensorSpec

BLOCKED = [("nChw8c", 8, 960, 729), ("nChw16c", 16, 1280, 825)]


def numbered(*shape):
    return np.arange(1.0, np.prod(shape) + 1).reshape(shape)


@pytest.mark.parametrize(
    ("layout", "shape"),
    [
        ("NCHW", (1, 2, 3, 4)),
        ("NHWC", (1, 3, 4, 2)),
        ("HWCN", (3, 4, 2, 1)),
        ("NCDHW", (1, 2, 3, 4, 5)),
        ("NDHWC", (1, 3, 4, 5, 2)),
        ("DHWCN", (3, 4, 5, 2, 1)),
    ],
)
def test_the_tag_decides_the_shape_that_a_kernel_sees(layout, shape):
    spec = TensorSpec(shape, "float64", layout)
    logical = numbered(*sorted(shape))
    assert spec.logical_shape == logical.shape
    assert spec.from_logical(logical).shape == spec.storage_shape == shape
    np.testing.assert_array_equal(spec.to_logical(spec.from_logical(logical)), logical)


def test_equal_dims_under_another_tag_are_another_tensor():
    assert TensorSpec((1, 2, 3, 4), "float32", "NHWC").logical_shape == (1, 4, 2, 3)


@pytest.mark.parametrize(("layout", "block", "stored", "offset"), BLOCKED)
def test_blocked_offsets_and_zero_padding(layout, block, stored, offset):
    spec, logical = TensorSpec((2, 17, 5, 4), "float64", layout), numbered(2, 17, 5, 4)
    memory = spec.from_logical(logical).ravel()
    assert (spec.size, spec.logical_shape) == (680, (2, 17, 5, 4))
    assert spec.storage_shape == (2, stored // 40 // block, 5, 4, block)
    assert (memory.size, np.count_nonzero(memory)) == (stored, 680)
    assert memory[offset] == logical[1, 9, 2, 3]
    n, c, h, w = np.indices(logical.shape)
    offsets = n * stored // 2 + (c // block * 20 + h * 4 + w) * block + c % block
    np.testing.assert_array_equal(memory[offsets], logical)
    np.testing.assert_array_equal(spec.to_logical(memory.reshape(spec.storage_shape)), logical)


PLUGIN = """
import json
import numpy as np
import opcase

@opcase.op(inputs={"x": "float32[*dims]"}, outputs={"y": "float32[*dims]"},
           layouts={"x": ["ARRAY", "NCHW", "NHWC", "nChw8c", "nChw16c"], "y": "x"})
def plus_one(x):
    return x + 1

@opcase.kernel("plus_one", "careful")
def careful(x, *, spec):
    seen = {"shape": x.shape, "strides": [step // 4 for step in x.strides],
            "values": x.tolist(), "memory": x.ravel("K").tolist()}
    with open("seen.jsonl", "a") as log:
        print(json.dumps(seen), file=log)
    return spec["y"].from_logical(spec["x"].to_logical(x) + 1)

@opcase.kernel("plus_one", "whole_buffer")
def whole_buffer(x):
    return x + 1
"""


@pytest.fixture
def run_on(cli, tmp_path):
    """Runs both kernels on one input. Returns the run, and what the first call was given."""

    def run(tensor):
        (tmp_path / "plugin.py").write_text(PLUGIN)
        (tmp_path / "one.prototxt").write_text(f'op_name: "plus_one" input {{ id: "x" {tensor} }}')
        done = cli("run", "one.prototxt", "--plugin", "plugin.py")
        assert "plus_one.one/careful" in done.passed, done.out
        return done, json.loads((tmp_path / "seen.jsonl").read_text().splitlines()[0])

    return run


@pytest.mark.parametrize(
    ("strides", "memory"),
    [([1, 3], [0, 4, 8, 1, 5, 9, 2, 6, 10, 3, 7, 11]), ([4, 1], list(range(12)))],
)
def test_strides_reach_the_kernel(run_on, strides, memory):
    run, seen = run_on(f"shape {{ dims: [3, 4] dim_stride: {strides} }} value_f: {memory}")
    assert run.code == 0
    assert (seen["shape"], seen["strides"], seen["memory"]) == ([3, 4], strides, memory)
    assert seen["values"] == [[4 * i + j for j in range(4)] for i in range(3)]


@pytest.mark.parametrize(("layout", "block", "stored", "offset"), BLOCKED)
def test_blocked_runs_demand_zero_padding(run_on, layout, block, stored, offset):
    logical = numbered(2, 17, 5, 4)
    run, seen = run_on(
        f"shape {{ dims: [2, 17, 5, 4] }} layout: LAYOUT_{layout.upper()} "
        f"value_f: {logical.ravel().tolist()}"
    )
    memory = seen["memory"]
    assert (len(memory), memory.count(0), seen["shape"][-1]) == (stored, stored - 680, block)
    assert memory[offset] == logical[1, 9, 2, 3]
    assert run.failed == ["plus_one.one/whole_buffer"]
    assert "padded channels" in run.failures["plus_one.one/whole_buffer"]
