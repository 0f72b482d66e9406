import itertools
import math

import numpy as np
import pytest

import opcase
from opcase_kernels.mutual_information import data, numpy_kernel
from opcase_kernels.mutual_information.invariants import GRADIENT_SUMS
from opcase_kernels.mutual_information.op import (
    mutual_information_backward,
    mutual_information_forward,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
variants = pytest.mark.parametrize("modified", [0, 1])


def edges(B, S, T, modified=0, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(B, S, T + 1 - modified)), rng.normal(size=(B, S + 1, T))


def forward(px, py, boundary=None):
    junk = np.full((*py.shape[:2], py.shape[2] + 1), 7.0, px.dtype)
    return mutual_information_forward(px, py, boundary, junk)


def backward(px, py, boundary, ans_grad):
    p, _ = forward(px, py, boundary)
    return mutual_information_backward(px, py, boundary, p, ans_grad, overwrite_ans_grad=True)


def paths(s, t, s1, t1, modified):
    """Every path, as a list of (0 for px or 1 for py, s, t)."""
    if (s, t) == (s1, t1):
        yield []
    elif s <= s1 and t <= t1:
        yield from ([(0, s, t), *rest] for rest in paths(s + 1, t + modified, s1, t1, modified))
        yield from ([(1, s, t), *rest] for rest in paths(s, t + 1, s1, t1, modified))


def every_box(S, T):
    return np.array(list(itertools.product(range(S + 1), range(T + 1), repeat=2)))


@variants
@pytest.mark.parametrize("masked", [0, 0.2])
def test_every_box_against_path_enumeration(modified, masked):
    boxes = np.array([box for box in every_box(3, 4) if box[0] <= box[2] and box[1] <= box[3]])
    px, py = edges(len(boxes), 3, 4, modified)
    rng = np.random.default_rng(1)
    px[rng.random(px.shape) < masked] = py[rng.random(py.shape) < masked] = -np.inf
    ans_grad = rng.normal(size=len(boxes))
    _, ans = forward(px, py, boxes)
    arrived, *grads = backward(px, py, boxes, ans_grad)
    for b, box in enumerate(boxes):
        found = list(paths(*box, modified))
        weights = [math.exp(sum((px, py)[k][b, s, t] for k, s, t in path)) for path in found]
        assert math.exp(ans[b]) == pytest.approx(sum(weights), rel=1e-13, abs=0)
        if sum(weights):
            used = np.zeros_like(px[b]), np.zeros_like(py[b])
            for path, weight in zip(found, weights, strict=True):
                for k, s, t in path:
                    used[k][s, t] += ans_grad[b] * weight / sum(weights)
            for grad, wanted in zip(grads, used, strict=True):
                np.testing.assert_allclose(grad[b], wanted, rtol=1e-12)
            assert arrived[b] == pytest.approx(ans_grad[b])


@pytest.mark.parametrize(("S", "T"), [(0, 0), (0, 5), (1, 1), (15, 104), (33, 33), (380, 380)])
def test_zero_edges_count_the_paths(S, T):
    for modified, count in enumerate([math.comb(S + T, S), math.comb(T, S)]):
        _, ans = forward(np.zeros((1, S, T + 1 - modified)), np.zeros((1, S + 1, T)))
        assert ans[0] == pytest.approx(math.log(count), rel=1e-13)


def test_zero_edges_have_binomial_gradients():
    S, T = 9, 14
    _, px_grad, _ = backward(np.zeros((1, S, T + 1)), np.zeros((1, S + 1, T)), None, np.ones(1))
    for s, t in np.ndindex(S, T + 1):
        through = math.comb(s + t, s) * math.comb(S - s - 1 + T - t, T - t)
        assert px_grad[0, s, t] == pytest.approx(through / math.comb(S + T, S), rel=1e-12)


def test_offsets_and_transposition():
    px, py = edges(2, 6, 9)
    ans = forward(px, py)[1]
    np.testing.assert_allclose(forward(px + 2, py - 3)[1], ans + 6 * 2 - 9 * 3)
    np.testing.assert_allclose(forward(py.swapaxes(1, 2), px.swapaxes(1, 2))[1], ans)


@variants
def test_gradients_against_finite_differences(modified):
    px, py = edges(2, 4, 6, modified)
    boundary, ans_grad = np.array([[0, 0, 4, 6], [1, 1, 3, 5]]), np.array([1.5, -0.7])
    _, *grads = backward(px, py, boundary, ans_grad)
    for tensor, grad in zip((px, py), grads, strict=True):
        for index in np.ndindex(tensor.shape):
            middle, sides = tensor[index], []
            for step in (1e-6, -1e-6):
                tensor[index] = middle + step
                sides.append(forward(px, py, boundary)[1] @ ans_grad)
            tensor[index] = middle
            assert grad[index] == pytest.approx((sides[0] - sides[1]) / 2e-6, abs=1e-8)


def test_inverted_rows_and_points_outside_the_box_are_left_alone():
    px, py = edges(3, 4, 6)
    boundary, ans_grad = np.array([[3, 0, 2, 6], [0, 5, 4, 4], [1, 2, 3, 4]]), np.full(3, 2.0)
    p, ans = forward(px, py, boundary)
    assert np.argwhere(p != 7).tolist() == [[2, s, t] for s in (1, 2, 3) for t in (2, 3, 4)]
    assert ans.tolist() == [0, 0, p[2, 3, 4]]
    arrived, px_grad, py_grad = backward(px, py, boundary, ans_grad)
    assert arrived[:2].tolist() == [2, 2]
    assert not px_grad[:2].any() and not py_grad[:2].any()


def test_without_a_path_an_edge_between_unreached_points_weighs_one():
    px, py = np.full((1, 1, 3), -np.inf), np.full((1, 2, 2), 0.5)
    assert forward(px, py)[1].tolist() == [-np.inf]
    arrived, px_grad, py_grad = backward(px, py, None, np.array([3.0]))
    assert (arrived.tolist(), px_grad.any(), py_grad.tolist()) == ([0], False, [[[0, 0], [3, 3]]])


@pytest.mark.parametrize("row", [[-1, 0, 2, 3], [0, 0, 3, 3], [0, 4, 2, 3], [0, 0, 2, 2**32 + 3]])
def test_a_row_out_of_range_is_refused(row):
    with pytest.raises(opcase.BadParam, match=r"opt_boundary\[1\]"):
        forward(*edges(2, 2, 3), np.array([[0, 0, 2, 3], row]))


@variants
@pytest.mark.parametrize(("S", "T"), [(0, 0), (0, 3), (3, 0), (1, 1), (33, 5), (5, 33)])
def test_drawn_boxes_are_valid_and_have_a_path(S, T, modified):
    boxes = data.ragged_boxes(opcase.Rng(S, T), 50, S, T, modified)
    assert (boxes[:, :2] <= boxes[:, 2:]).all()
    assert np.isfinite(forward(*edges(50, S, T, modified), boxes)[1]).all()
    assert boxes[:, :2].any() == bool(S or T)


def test_portable_log_add_is_logaddexp():
    values = np.r_[np.linspace(-60, 60, 401), -np.inf, np.inf, np.nan, -1e30, 1e-300, 900]
    a, b = np.meshgrid(values, values)
    np.testing.assert_allclose(data.portable_log_add(a, b), np.logaddexp(a, b), 4e-16, 4e-16)


def numpy_backward(px, py, boundary, p, ans_grad):
    out = ans_grad.copy(), np.empty_like(px), np.empty_like(py)
    numpy_kernel.backward(px, py, boundary, p, out[0], overwrite_ans_grad=True, out=out)
    return out


@variants
@pytest.mark.parametrize(("S", "T"), [(2, 4), (4, 2)])
@pytest.mark.parametrize("special", [-np.inf, np.inf, np.nan])
def test_kernels_agree_on_every_box_with_special_values(S, T, modified, special):
    torch = pytest.importorskip("torch")
    from opcase_kernels.mutual_information import torch_kernel

    boxes = every_box(S, T)
    px, py = edges(len(boxes), S, T, modified)
    rng = np.random.default_rng(2)
    for value in (-np.inf, special):
        px[rng.random(px.shape) < 0.1] = py[rng.random(py.shape) < 0.1] = value
    p, ans = forward(px, py, boxes)
    ans_grad = rng.normal(size=len(boxes))
    wanted = p, ans, *backward(px, py, boxes, ans_grad)

    out = np.full_like(p, 7), np.empty_like(ans)
    numpy_kernel.forward(px, py, boxes, out[0], out=out)
    from_numpy = *out, *numpy_backward(px, py, boxes, p, ans_grad)
    tensors = [torch.from_numpy(x) for x in (px, py, boxes, p, ans_grad)]
    from_torch = (
        *torch_kernel.forward(*tensors[:3], torch.full_like(tensors[3], 7)),
        *torch_kernel.backward(*tensors, overwrite_ans_grad=True),
    )
    for got, expected in zip((*from_numpy, *from_torch), wanted * 2, strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-12, atol=1e-13)


def compare_sums(px, py, scale=1.0):
    """The float32 kernel's worst error over its allowance, and the largest allowance."""
    px, py = px.astype(np.float32), py.astype(np.float32)
    p = forward(px.astype(float), py.astype(float))[0].astype(np.float32)
    inputs = px, py, None, p, np.ones(len(p), np.float32)
    exact = [x if x is None else x.astype(float) for x in inputs]
    names = "ans_grad", "px_grad", "py_grad"
    expected = mutual_information_backward(*exact, overwrite_ans_grad=True)
    expected = dict(zip(names, expected, strict=True))
    got = {name: x * scale for name, x in zip(names, numpy_backward(*inputs), strict=True)}
    checks = [invariant(*exact, got, expected, 2**-24) for invariant in GRADIENT_SUMS]
    value, wanted, allowed = (np.hstack(parts) for parts in zip(*checks, strict=True))
    assert (wanted == 1).all()
    return (np.abs(value - wanted) / allowed).max(), allowed.max()


def test_gradient_sums_are_tight_on_a_long_lattice():
    px, py = (np.random.default_rng(0).uniform(-1.5, 1.5, x.shape) for x in edges(1, 380, 380))
    margin, allowed = compare_sums(px, py)
    assert margin < 0.5 and allowed < 3e-3
    assert compare_sums(px, py, scale=1.004)[0] > 1


@variants
@pytest.mark.parametrize(("x", "y"), [(0, 0), (-0.7, -0.3), (-9.1, -2e-5), (10.1, -9.7)])
def test_gradient_sums_allow_for_edges_that_all_round_alike(x, y, modified):
    px, py = edges(1, 60, 400, modified)
    assert compare_sums(np.full_like(px, x), np.full_like(py, y))[0] < 0.7


def test_the_int32_only_example_fails_exactly_its_int64_cases(cli, repo):
    example = repo / "examples" / "int32_boundary"
    run = cli("run", example / "cases", "--plugin", example / "kernel.py")
    assert (run.code, len(run.passed), len(run.failed)) == (1, 12, 12)
    for name, message in run.failures.items():
        assert "int64" in name
        assert "NOT_SUPPORTED: opt_boundary must be int32, but is int64" in message
    ours = cli("run", example / "cases", "--backend", "numpy")
    assert (ours.code, len(ours.passed)) == (0, 24)
