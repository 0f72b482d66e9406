"""The C kernels at each vector width: through the runner, and called directly."""

import ctypes as c
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from opcase.arrays.dtypes import DTYPES
from opcase.native import abi
from opcase.native.compiler import compiled
from opcase_kernels.mutual_information import op

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

SOURCE = Path(op.__file__).with_name("native.c")
FLAGS = {
    "native": ["-pthread"],
    "avx2": ["-pthread", "-DMI_MAX_VECTOR_BYTES=32", '-DMI_BACKEND="avx2"'],
    "portable": ["-pthread", "-DMI_MAX_VECTOR_BYTES=16", '-DMI_BACKEND="portable"'],
}
FLOATS = [np.float32, np.float64]


class Direct:
    """Calls the library on NumPy arrays, with a workspace that is poisoned and misaligned."""

    def __init__(self, path):
        describe = c.CDLL(str(path)).opcase_library
        describe.restype = c.POINTER(abi.Library)
        self.kernels = describe().contents.kernels

    def call(self, index, inputs, outputs, threads=1, missing_bytes=0):
        kernel, size = self.kernels[index], c.c_size_t()
        call = abi.Call(c.sizeof(abi.Call), len(inputs), len(outputs), 1, threads)
        call.inputs, call.outputs = tensors(inputs), tensors(outputs)
        call.params = c.pointer(abi.Param(b"overwrite_ans_grad", 1, c.pointer(c.c_int64(1))))
        assert kernel.query_workspace(call, size) == abi.OK, call.message
        memory = np.full(size.value + 2, 0xFF, np.uint8)
        call.workspace, call.workspace_size = memory.ctypes.data + 1, size.value - missing_bytes
        status = kernel.run(call)
        assert memory[0] == memory[-1] == 0xFF
        return status, call.message.decode()

    def forward(self, px, py, boundary, p, threads=1):
        outputs = [p.copy(), np.full(len(p), np.nan, p.dtype)]
        assert self.call(0, [px, py, boundary, outputs[0]], outputs, threads) == (abi.OK, "")
        return outputs

    def backward(self, px, py, boundary, p, ans_grad, threads=1):
        outputs = [ans_grad.copy(), np.full_like(px, np.nan), np.full_like(py, np.nan)]
        assert self.call(1, [px, py, boundary, p, outputs[0]], outputs, threads) == (abi.OK, "")
        return outputs

    def both(self, px, py, boundary, p, threads=1):
        p, ans = self.forward(px, py, boundary, p, threads)
        return [p, ans, *self.backward(px, py, boundary, p, np.ones_like(ans), threads)]


def tensors(arrays):
    def describe(array):
        shape, strides = np.array([array.shape, np.array(array.strides) // array.itemsize]).tolist()
        dims = c.c_int64 * array.ndim
        code = DTYPES[array.dtype.name].dlpack_code
        fields = (array.ndim, code, 8 * array.itemsize, 1, dims(*shape), dims(*strides))
        return c.pointer(abi.Tensor(array.ctypes.data if array.size else None, 1, 0, *fields))

    listed = [None if array is None else describe(array) for array in arrays]
    return (c.POINTER(abi.Tensor) * len(listed))(*listed)


def build(backend):
    library, _ = compiled(SOURCE, FLAGS[backend])
    return library


@pytest.fixture(scope="module", params=FLAGS)
def native(request):
    return Direct(build(request.param))


def draw(B, S, T, modified=0, dtype=np.float32):
    rng = np.random.default_rng([B, S, T])
    shapes = [(B, S, T + 1 - modified), (B, S + 1, T), (B, S + 1, T + 1)]
    return [rng.uniform(-2, 2, shape).astype(dtype) for shape in shapes]


def assert_all_close(got, expected, tolerance):
    for one, other in zip(got, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance)


def assert_same_bits(got, expected):
    assert [array.tobytes() for array in got] == [array.tobytes() for array in expected]


@pytest.mark.parametrize("backend", ["avx2", "portable"])
def test_the_narrower_builds_pass_bundled_cases(cli, repo, backend):
    # The guards are the same code in every build, and sizes have a test of their own below.
    stems = ("boundaries", "storage", "values", "forward_both_ways", "forward_overwriting")
    files = sorted(f for f in repo.glob("cases/mutual_information_*/*") if f.stem in stems)
    fewer = "--gtest_filter=-*.sizes*:*.long*"
    run = cli("run", *files, "--library", build(backend), "--fail-on-skip", fewer)
    assert run.code == 0, run.out
    assert all(name.endswith(f"/{backend}") for name in run.passed)


def test_without_a_compiler_the_backend_is_skipped_with_the_reason(cli, repo):
    case = repo / "cases/mutual_information_forward/long.prototxt"
    run = cli("run", case, "--backend", "native", env={"CC": "absent_compiler"})
    assert run.skipped and not run.passed and not run.failed
    assert "absent_compiler" in run.out


@pytest.mark.parametrize("modified", [0, 1])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 3e-4), (np.float64, 1e-12)])
def test_boxes_that_end_around_every_tile_and_strip(native, dtype, tolerance, modified):
    heights, widths = [0, 1, 3, 4, 7, 8, 15, 16, 17, 63, 64, 65, 129], [0, 1, 2, 15, 16, 17, 131]
    boundary = np.array([[1, 2, 1 + n, 2 + m] for n in heights for m in widths])
    px, py, p = draw(len(boundary), 130, 133, modified, dtype)
    got = native.both(px, py, boundary, p)
    assert_all_close(got[:2], op.mutual_information_forward(px, py, boundary, p), tolerance)
    # With no path the gradients are no probabilities, but still go by the reference's rule.
    with np.errstate(all="ignore"):
        expected = op.mutual_information_backward(
            px, py, boundary, got[0], np.ones_like(got[1]), overwrite_ans_grad=True
        )
    assert_all_close(got[2:], expected, tolerance)


@pytest.mark.parametrize("modified", [0, 1])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_special_values_spread_as_in_the_reference(native, special, dtype, modified):
    px, py, p = draw(60, 18, 21, modified, dtype)
    rng = np.random.default_rng(0)
    for item in range(60):
        edges = (px, py)[item % 2][item]
        edges.flat[rng.integers(0, edges.size, 1 + item // 4)] = special
    got = native.both(px, py, None, p)
    with np.errstate(all="ignore"):
        expected = op.mutual_information_forward(px, py, None, p)
        expected += op.mutual_information_backward(
            px, py, None, got[0], np.ones_like(got[1]), overwrite_ans_grad=True
        )
    assert_all_close(got, expected, 1e-4)


@pytest.mark.parametrize("dtype", FLOATS)
def test_log_add_keeps_its_relative_accuracy_however_small_the_result(native, dtype):
    info = np.finfo(dtype)
    gaps = np.concatenate([np.linspace(0, 3, 5000), np.linspace(3, -np.log(info.tiny), 5000)])
    px, py, p = (np.zeros_like(array) for array in draw(len(gaps), 1, 1, dtype=dtype))
    px[:, 0, 0] = -gaps
    _, ans = native.forward(px, py, None, p)
    exact = np.log1p(np.exp(px[:, 0, 0].astype(np.longdouble)))
    assert np.max(abs(ans / exact - 1)) < 3 * info.eps


@pytest.mark.parametrize("dtype", FLOATS)
def test_edge_weights_are_accurate_from_underflow_to_overflow(native, dtype):
    info = np.finfo(dtype)
    top = np.log(info.max)
    px, py, p = (np.zeros_like(array) for array in draw(20000, 0, 1, dtype=dtype))
    py[:, 0, 0] = np.linspace(np.log(info.smallest_subnormal) - 2, top + 2, len(py))
    py[:3, 0, 0] = np.nextafter(top, dtype(0)), top, np.nextafter(top, dtype(np.inf))
    _, _, weights = native.backward(px, py, None, p, np.ones(len(p), dtype))
    with np.errstate(over="ignore"):
        exact = np.exp(py.astype(np.longdouble))
    exact[exact > info.max] = 0
    assert np.all(abs(weights - exact) <= 2 * info.eps * exact + info.smallest_subnormal)


@pytest.mark.parametrize("dtype", FLOATS)
def test_subnormal_gradients_are_rounded_and_not_flushed(native, dtype):
    px, py, p = (np.zeros_like(array) for array in draw(1, 0, 1, dtype=dtype))
    py -= 1
    _, _, weight = native.backward(px, py, None, p, np.ones(1, dtype))
    small = np.finfo(dtype).tiny / np.array([3], dtype)
    _, _, py_grad = native.backward(px, py, None, p, small)
    assert py_grad == weight * small > 0


def assert_relatively_close(got, expected):
    """Down to the subnormal numbers, and with infinities and NaN in the same places."""
    for one, other in zip(got, expected, strict=True):
        info = np.finfo(one.dtype)
        np.testing.assert_allclose(one, other, 200 * info.eps, 50 * info.smallest_subnormal)


def reference_backward(px, py, p, ans_grad):
    with np.errstate(all="ignore"):
        return op.mutual_information_backward(px, py, None, p, ans_grad, overwrite_ans_grad=True)


@pytest.mark.parametrize("modified", [0, 1])
@pytest.mark.parametrize("dtype", FLOATS)
def test_gradients_that_fade_to_zero_keep_their_relative_accuracy(native, dtype, modified):
    px, py, p = draw(4, 50, 170, modified, dtype)
    steepness = np.finfo(dtype).maxexp / 16
    px, py = px * steepness, py * steepness
    p, _ = native.forward(px, py, None, p)
    ans_grad = np.array([1, -0.3, 1e-30, 0], dtype)
    got = native.backward(px, py, None, p, ans_grad)
    assert 0.2 < np.mean(got[2][0] == 0) < 0.9
    assert_relatively_close(got, reference_backward(px, py, p, ans_grad))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("sign", [1, -1])
def test_weights_whose_product_is_out_of_range_still_carry_a_gradient(native, dtype, sign):
    top = np.finfo(dtype).maxexp
    px, py, p = (np.zeros_like(array) for array in draw(39, 0, 40, dtype=dtype))
    for t in range(39):
        py[t, 0, t : t + 2] = sign * 0.7 * top * np.log(2)
    ans_grad = np.full(39, 2.0 ** (-sign * 0.7 * top), dtype)
    got = native.backward(px, py, None, p, ans_grad)
    assert np.all((got[0] > 0) & (got[0] < np.inf))
    assert_relatively_close(got, reference_backward(px, py, p, ans_grad))


@pytest.mark.parametrize("modified", [0, 1])
@pytest.mark.parametrize("dtype", FLOATS)
def test_gradients_overflow_only_where_the_reference_does(native, dtype, modified):
    info = np.finfo(dtype)
    ans_grad = np.array([1, -1e6, info.max / 2**40, -info.max / 4, np.inf, np.nan], dtype)
    # This p is not the forward pass's, so the gradients grow by more than 2^40.
    px, py, p = draw(len(ans_grad), 20, 50, modified, dtype)
    got = native.backward(px, py, None, p, ans_grad)
    assert 2**40 < got[0][0] < np.inf and np.isinf(got[0][2])
    assert_relatively_close(got, reference_backward(px, py, p, ans_grad))


def test_threads_and_strides_change_no_bit(native):
    px, py, p = draw(7, 70, 45)
    expected = native.both(px, py, None, p)
    for threads in (2, 3, 64):
        assert_same_bits(native.both(px, py, None, p, threads), expected)
    backwards = px[:, ::-1, ::-1].copy()[:, ::-1, ::-1]
    assert_same_bits(native.both(backwards, np.asfortranarray(py), None, p), expected)


def test_calls_from_several_threads_at_once_do_not_mix(native):
    problems = [draw(5, 20 + i, 40) for i in range(4)] * 25
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: native.both(x[0], x[1], None, x[2], 3), problems))
    for (px, py, p), got in zip(problems, results, strict=True):
        assert_same_bits(got, native.both(px, py, None, p))


def test_a_short_workspace_is_refused_with_nothing_written(native):
    px, py, p = draw(2, 3, 4)
    outputs = [p.copy(), np.full(2, 7, np.float32)]
    status, message = native.call(0, [px, py, None, outputs[0]], outputs, missing_bytes=1)
    assert status == abi.BAD_PARAM and "workspace" in message
    assert_same_bits(outputs, [p, np.full(2, 7, np.float32)])


def test_the_benchmark_runs_and_its_scalar_peer_agrees(repo):
    script = repo / "benchmarks/native_mutual_information.py"
    command = [sys.executable, script, "--seconds", "0", "--vector-bytes", "16"]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert [line.split()[1] for line in lines[1:]] == ["forward", "backward"] * 2
