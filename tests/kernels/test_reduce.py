import numpy as np
import pytest
import torch

import opcase
from opcase_kernels.reduce.op import reduce
from opcase_kernels.reduce.torch_calls import CALLS

X = torch.from_numpy(np.random.default_rng(0).normal(size=(3, 5, 4)).round(1))
WITH_NAN = X.masked_fill(X == 0.4, torch.nan)
FLATTENED = "REDUCE_TENSOR_FLATTENED_INDICES"


def reference(x, shape, dtype="float64", **params):
    spec = {"x": opcase.TensorSpec(x.shape, dtype), "y": opcase.TensorSpec(shape, dtype)}
    return reduce(x, spec=spec, **params)


@pytest.mark.parametrize(
    ("name", "x", "arguments"),
    [
        ("sum", X, ()),
        ("sum", X, ([-1],)),
        ("sum", X, ([2, 0], True)),
        ("mean", X, ([1],)),
        ("prod", X, (-2, True)),
        ("amax", WITH_NAN, ([0, 1],)),
        ("amin", X, ()),
        ("max", X, ()),
        ("max", WITH_NAN, (1,)),
        ("min", X, (-1, True)),
        ("argmax", X, ()),
        ("argmin", WITH_NAN, (1,)),
        ("all", X > -1, (1,)),
        ("any", X > 1, ([0],)),
        *[("linalg_vector_norm", X, (p, [1])) for p in (0, 0.5, 1, 2, 3)],
    ],
)
def test_reference_gives_what_pytorch_gave_for_a_recorded_call(name, x, arguments):
    calls = []
    CALLS[name](lambda op, inputs, params: calls.append((inputs["x"], params)), x, *arguments)
    ((recorded, params),) = calls
    expected = getattr(torch.ops.aten, name)(x, *arguments)
    expected = expected if isinstance(expected, tuple) else (expected,)
    del params["keep_dims"]
    dtype = str(x.dtype).removeprefix("torch.")
    results = reference(recorded.numpy(), tuple(expected[0].shape), dtype, **params)
    if name.startswith("arg"):
        results = results[1:]  # PyTorch gives the indices alone
    for got, wanted in zip(results, expected, strict=False):
        np.testing.assert_allclose(got, wanted, atol=1e-13)


def test_other_calls_are_not_recorded():
    calls = []

    def record(*arguments, **keywords):
        calls.append(arguments)

    CALLS["sum"](record, X.int())
    CALLS["mean"](record, X, dtype=torch.float32)
    CALLS["max"](record, X, X)
    CALLS["linalg_vector_norm"](record, X, torch.inf)
    assert not calls


@pytest.mark.parametrize(
    ("mode", "value", "index"),
    [("MAX", 4, 1), ("MAX_LAST_INDEX", 4, 3), ("MIN", -1, 2), ("MIN_LAST_INDEX", -1, 5)],
)
def test_extremes_skip_nan_and_scale_only_their_values(mode, value, index):
    x = np.array([np.nan, 4, -1, 4, np.nan, -1, np.nan])
    params = {"mode": f"REDUCE_TENSOR_{mode}", "is_indices": FLATTENED, "alpha": 2, "beta": 1}
    assert reference(x, (), **params) == (2 * value + 1, index)


def test_an_integer_mean_truncates_towards_zero():
    y, _ = reference(np.array([[-7, 7], [0, 0]]), (2,), "int32", mode="REDUCE_TENSOR_AVG")
    assert y.tolist() == [-3, 3]


UPSTREAM_FORM = """
op_name: "reduce"
op_type: REDUCE
input {{
  id: "input" shape {{ dims: [64, 9] }} layout: LAYOUT_ARRAY dtype: {dtype}
  random_data {{ seed: 23 distribution: UNIFORM lower_bound: -128 upper_bound: 128 }}
}}
output {{ id: "output" shape {{ dims: {dims} }} layout: LAYOUT_ARRAY dtype: {dtype} }}
reduce_param {{ axises: {axis} mode: REDUCE_TENSOR_{mode} keep_dims: {keep} }}
test_param {{ error_func: DIFF1 error_threshold: {threshold} baseline_device: CPU }}
"""


def test_upstream_cases_pass_whatever_shape_they_declare(cli, tmp_path):
    forms = [
        ("ADD", "DTYPE_FLOAT", 0, [9], "true", 0.003),
        ("AVG", "DTYPE_HALF", -1, [1], "false", 0.003),
        ("AND", "DTYPE_UINT8", 0, [1, 9], "false", 0),
        ("OR", "DTYPE_UINT8", 1, [64, 1], "false", 0),
    ]
    for mode, dtype, axis, dims, keep, threshold in forms:
        text = UPSTREAM_FORM.format(
            mode=mode, dtype=dtype, axis=axis, dims=dims, keep=keep, threshold=threshold
        )
        (tmp_path / f"{mode}.prototxt").write_text(text)
    run = cli("run", ".", "--backend", "numpy", "--backend", "reference")
    assert (run.code, len(run.passed)) == (0, 8), run.out
