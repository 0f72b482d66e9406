"""The references against PyTorch and the inner-product identity, and the numpy backend's paths."""

import dataclasses
import itertools

import numpy as np
import pytest

import opcase
from opcase import TensorSpec
from opcase_kernels.convolution import masks, numpy_kernel, selector, winograd
from opcase_kernels.convolution.op import (
    convolution_backward_data,
    convolution_backward_filter,
    convolution_forward,
)
from opcase_kernels.convolution.selector import AUTO, DIRECT, GEMM, WINOGRAD, ConvParameters

LAYOUTS = {4: "NCHW", 5: "NCDHW"}
DEFAULTS = {
    "dimnb": 0,
    "stride": (),
    "dilation": (),
    "pad": (),
    "pad_mode": "PAD_EXPLICIT",
    "group_count": 1,
}
# The shapes of x and w, the parameters, and the (before, after) that they amount to on each axis.
GEOMETRIES = [
    ((2, 3, 6, 7), (4, 3, 3, 3), {}, [(0, 0), (0, 0)]),
    ((2, 4, 5, 8), (6, 2, 3, 3), {"pad": (1, 0, 3, 2), "group_count": 2}, [(1, 0), (3, 2)]),
    ((1, 3, 7, 7), (6, 1, 2, 3), {"pad": (2, 1), "group_count": 3}, [(2, 2), (1, 1)]),
    ((2, 2, 9, 8), (3, 2, 1, 2), {"stride": (3, 4), "pad_mode": "PAD_SAME"}, [(0, 0), (0, 0)]),
    (
        (1, 2, 6, 5),
        (3, 2, 3, 2),
        {"stride": (2, 1), "dilation": (2, 1), "pad_mode": "PAD_SAME"},
        [(1, 2), (0, 1)],
    ),
    (
        (2, 4, 4, 6, 5),
        (2, 2, 2, 3, 2),
        {"stride": (2, 1, 3), "dilation": (1, 2, 3), "pad": (0, 1, 2, 0, 1, 3), "group_count": 2},
        [(0, 1), (2, 0), (1, 3)],
    ),
]


def draw(*shapes):
    rng = np.random.default_rng(0)
    return [rng.uniform(-1, 1, shape) for shape in shapes]


def spec_of(**arrays):
    return {
        name: TensorSpec(array.shape, array.dtype.name, LAYOUTS.get(array.ndim, "ARRAY"))
        for name, array in arrays.items()
    }


def reference_results(x, w, dy, params):
    spec = spec_of(dx=x, dw=w)
    return (
        convolution_forward(x, w, None, **params),
        convolution_backward_data(np.array(x.shape), w, dy, spec=spec, **params),
        convolution_backward_filter(x, np.array(w.shape), dy, spec=spec, **params),
    )


def kernel_results(x, w, dy, params):
    sizes = {"input_sizes": np.array(x.shape), "filter_sizes": np.array(w.shape)}
    keywords = DEFAULTS | params | {"spec": spec_of(x=x, dx=x, w=w, dw=w, y=dy, dy=dy, **sizes)}
    return (
        numpy_kernel.forward(x, w, None, **keywords),
        numpy_kernel.backward_data(sizes["input_sizes"], w, dy, **keywords),
        numpy_kernel.backward_filter(x, sizes["filter_sizes"], dy, **keywords),
    )


def operands(x_shape, w_shape, params):
    y = convolution_forward(np.zeros(x_shape), np.zeros(w_shape), None, **params)
    return draw(x_shape, w_shape, y.shape)


@pytest.mark.parametrize(("x_shape", "w_shape", "params", "pads"), GEOMETRIES)
def test_references_match_pytorch(x_shape, w_shape, params, pads):
    torch = pytest.importorskip("torch")
    x, w, dy = operands(x_shape, w_shape, params)
    bias = np.arange(len(w), dtype=float)
    their_x, their_w = (torch.tensor(array, requires_grad=True) for array in (x, w))
    their_y = (torch.conv2d if x.ndim == 4 else torch.conv3d)(
        torch.nn.functional.pad(their_x, list(itertools.chain(*reversed(pads)))),
        their_w,
        torch.tensor(bias),
        stride=params.get("stride", 1),
        dilation=params.get("dilation", 1),
        groups=params.get("group_count", 1),
    )
    their_y.backward(torch.tensor(dy))
    _, dx, dw = reference_results(x, w, dy, params)
    y = convolution_forward(x, w, bias, **params)
    for ours, theirs in ((y, their_y.detach()), (dx, their_x.grad), (dw, their_w.grad)):
        assert (ours.shape, ours.dtype) == (theirs.numpy().shape, theirs.numpy().dtype)
        np.testing.assert_allclose(ours, theirs.numpy(), rtol=0, atol=1e-13)


@pytest.mark.parametrize(("x_shape", "w_shape", "params", "pads"), GEOMETRIES)
def test_inner_product_identity(x_shape, w_shape, params, pads):
    x, w, dy = operands(x_shape, w_shape, params)
    y, dx, dw = reference_results(x, w, dy, params)
    assert [np.vdot(x, dx), np.vdot(w, dw)] == pytest.approx([np.vdot(y, dy)] * 2, rel=1e-12)


def test_references_keep_the_precision_they_are_given():
    arrays = [array.astype(np.float32) for array in operands((1, 2, 4, 4), (3, 2, 2, 2), {})]
    assert [result.dtype for result in reference_results(*arrays, {})] == [np.float32] * 3


def test_bad_filter_shape_inputs_give_tensorflows_value_with_a_good_shape():
    x = np.full((2, 1, 2, 2, 2), 0.5053710941)
    _, _, dw = reference_results(x, np.ones((1,) * 5), x, {"pad_mode": "PAD_VALID"})
    assert dw.item() == pytest.approx(4.086399, abs=1e-6)


@pytest.mark.parametrize(("taps", "stride", "outputs"), [(5, 1, 1), (6, 1, 0), (8, 2, 0)])
def test_a_filter_may_overhang_by_less_than_two_strides(taps, stride, outputs):
    x, w = draw((1, 2, 5, 5), (4, 2, taps, 2))
    assert convolution_forward(x, w, None, stride=(stride, 1)).shape == (1, 4, outputs, 4)


@pytest.mark.parametrize(("taps", "stride"), [(7, 1), (9, 2)])
def test_a_longer_overhang_is_refused(taps, stride):
    x, w = draw((1, 2, 5, 5), (4, 2, taps, 2))
    with pytest.raises(opcase.BadParam, match="negative"):
        convolution_forward(x, w, None, stride=(stride, 1))


@pytest.mark.parametrize("algo", [DIRECT, GEMM, WINOGRAD, AUTO])
@pytest.mark.parametrize(("x_shape", "w_shape", "params", "pads"), GEOMETRIES)
def test_every_path_matches_the_references(x_shape, w_shape, params, pads, algo):
    arrays = operands(x_shape, w_shape, params)
    results = kernel_results(*arrays, params | {"algo": algo})
    for got, expected in zip(results, reference_results(*arrays, params), strict=True):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize("algo", [DIRECT, GEMM])
def test_huge_padding_is_never_allocated(algo):
    params = {"pad": (2**30, 2**30), "stride": (2**30, 2**30)}
    x, w, dy = operands((1, 1, 1, 1), (1, 1, 1, 1), params)
    y, dx, dw = kernel_results(x, w, dy, params | {"algo": algo})
    np.testing.assert_array_equal(y[0, 0], np.pad(x[0, 0] * w[0, 0], 1))
    assert (dx.item(), dw.item()) == (w.item() * dy[0, 0, 1, 1], x.item() * dy[0, 0, 1, 1])


def test_same_padding_of_a_filter_without_taps():
    params = {"pad_mode": "PAD_SAME", "dilation": (3, 1), "algo": DIRECT}
    x, dy, sizes = *draw((1, 2, 5, 4), (1, 3, 5, 4)), np.array([3, 2, 0, 1])
    spec = spec_of(x=x, dy=dy, filter_sizes=sizes, dw=np.zeros(sizes))
    dw = numpy_kernel.backward_filter(x, sizes, dy, spec=spec, **DEFAULTS | params)
    assert dw.shape == (3, 2, 0, 1)


def test_only_non_finite_factors_on_the_padding_leave_a_result_open():
    geometry = {"I": (3, 3), "stride": (), "dilation": (), "pad": (), "pad_mode": "PAD_SAME"}
    w, dy = np.ones((2, 1, 3, 3)), np.ones((1, 2, 3, 3))
    assert not masks.weight_on_padding(w, O=(3, 3), **geometry).any()
    w[1, 0, 0, 1] = dy[0, 1, 0, 1] = np.inf
    top_row_of_channel_1 = [[[False] * 3] * 3, [[True] * 3, [False] * 3, [False] * 3]]
    assert masks.weight_on_padding(w, O=(3, 3), **geometry)[0].tolist() == top_row_of_channel_1
    assert (
        masks.gradient_on_padding(dy, R=(3, 3), **geometry)[:, 0].tolist() == top_row_of_channel_1
    )
    dx = np.array([np.nan, 1.0] * 2).reshape(1, 2, 1, 2)
    assert masks.weight_on_inserted_zeros(w, 2, {"dx": dx}).ravel().tolist() == [0, 0, 1, 0]


@pytest.fixture
def paths_taken(monkeypatch):
    taken = []

    def spy(path, name):
        function = getattr(path, name)

        def noted(*arguments):
            taken.append(path.__name__.rpartition(".")[2])
            return function(*arguments)

        monkeypatch.setattr(path, name, noted)

    for path in (numpy_kernel.direct, numpy_kernel.gemm, winograd):
        for name in ("forward", "backward_data", "backward_filter"):
            spy(path, name)
    return taken


@pytest.mark.parametrize(
    ("algo", "w_shape", "params", "path"),
    [
        (DIRECT, (2, 2, 3, 3), {}, "direct"),
        (GEMM, (32, 32, 3, 3), {}, "gemm"),
        (WINOGRAD, (2, 2, 3, 3), {}, "winograd"),
        (WINOGRAD, (2, 2, 3, 2), {}, "gemm"),
        (WINOGRAD, (2, 2, 3, 3), {"stride": (1, 2)}, "gemm"),
        (WINOGRAD, (2, 2, 3, 3), {"dilation": (2, 1)}, "gemm"),
        (AUTO, (2, 2, 3, 3), {}, "gemm"),
        (AUTO, (32, 32, 3, 3), {}, "winograd"),
    ],
)
def test_algo_chooses_the_path(paths_taken, algo, w_shape, params, path):
    kernel_results(*operands((1, w_shape[1], 6, 6), w_shape, params), params | {"algo": algo})
    assert paths_taken == [path] * 3


def test_winograd_check_values(paths_taken):
    x, w = np.arange(1.0, 17).reshape(1, 1, 4, 4), np.arange(1.0, 10).reshape(1, 1, 3, 3)
    y, _, _ = kernel_results(x, w, np.ones((1, 1, 2, 2)), {"algo": WINOGRAD})
    assert (y[0, 0].tolist(), paths_taken[0]) == ([[348, 393], [528, 573]], "winograd")


def key(in_channels, out_channels, size=(300, 300), dtype="float32", batch=1):
    ones, axes = (1,) * len(size), len(size)
    return ConvParameters(
        batch, in_channels, size, "NCHW", out_channels, (3,) * axes, ones, ones, (0,) * axes, dtype
    )


@pytest.mark.parametrize(
    ("parameters", "size", "included"),
    [
        (key(32, 128), 737_280_000, True),
        (key(128, 768), 4_423_680_000, False),
        (key(128, 768, dtype="float16"), 2_211_840_000, False),
        (key(372, 32), 2_142_720_000, True),
        (key(373, 32), 2_148_480_000, False),
        (key(32, 511, (256, 256)), 2**31 - 2**22, True),
        (key(32, 512, (256, 256)), 2**31, False),
        (key(32, 256, (256, 256), batch=16), 2**30, True),
        (key(32, 256, (256, 256), batch=17), 2**31, False),
    ],
)
def test_winograd_size_rule(parameters, size, included):
    assert (parameters.winograd_bytes, parameters.includes_winograd) == (size, included)
    assert (selector.select(parameters) == WINOGRAD) == included


def test_size_rule_ignores_a_third_axis():
    volume = key(32, 128, (300, 300, 300))
    assert (volume.winograd_bytes, volume.includes_winograd) == (737_280_000, True)
    assert selector.select(volume) == DIRECT


def test_each_of_the_11_fields_tells_keys_apart():
    first = key(32, 128)
    second = ConvParameters(2, 8, (9, 9), "NHWC", 4, (1, 1), (2, 2), (2, 2), (1, 1), "float16", 1)
    fields = dataclasses.asdict(second)
    keys = {first, *(dataclasses.replace(first, **{name: fields[name]}) for name in fields)}
    assert (len(fields), len(keys)) == (11, 12)
    assert key(32, 128) in keys


def test_choices_are_remembered_for_each_data_format():
    selector.select.cache_clear()
    for layout, shape in [("NCHW", (1, 2, 4, 4)), ("NHWC", (1, 4, 4, 2))] * 2:
        image = TensorSpec(shape, "float64", layout)
        x, w = draw(shape, (2, 2, 1, 1))
        spec = {"x": image, "y": image, **spec_of(w=w)}
        numpy_kernel.forward(x, w, None, spec=spec, algo=AUTO, **DEFAULTS)
    assert selector.select.cache_info()[:2] == (2, 2)
