import ml_dtypes
import numpy as np
import pytest

import opcase

PRODUCT = (
    'op_name: "product" size { name: "m" ints: 12 } '
    'size { name: "k" ints: 2048 } size { name: "n" ints: 9 }\n'
)
SQUARE = 'op_name: "affine" size { name: "rows" ints: 8 } size { name: "cols" ints: 8 }\n'
reference_calls = []


@opcase.op(inputs={"x": "F[n]"}, outputs={"y": "F[n]"}, dtypes={"F": ["float32", "float16"]})
def exponential(x):
    reference_calls.append(x.dtype)
    return np.exp(x) * np.exp(x) * np.exp(-x)


@opcase.op(inputs={"x": "T[m, k]"}, outputs={"y": "float32[m]"}, dtypes={"T": ["float32", "int8"]})
def picky_sum(x):
    if np.isnan(x).any():
        raise ValueError("no NaN here")
    return (x / 7).sum(axis=1)


def sequential(accumulator):
    def kernel(a, b):
        total = np.zeros((len(a), b.shape[1]), accumulator)
        for column, row in zip(a.T.astype(accumulator), b.astype(accumulator), strict=True):
            total += column[:, None] * row
        return total.astype(a.dtype)

    return kernel


def tf32(a, b):
    a, b = (
        (x.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32) for x in (a.copy(), b.copy())
    )
    return a @ b


@pytest.mark.parametrize(
    "data", ["", "lower_bound: 0 upper_bound: 1", "lower_bound: 0.1 upper_bound: 0.1"]
)
@pytest.mark.parametrize(
    ("dtype", "right", "wrong"),
    [
        ("FLOAT", "float32", "float16"),
        ("DOUBLE", "float64", "float32"),
        ("HALF", "float32", ml_dtypes.bfloat16),
    ],
)
def test_a_long_sum_passes_in_its_own_precision_only(judge, dtype, right, wrong, data):
    text = (
        PRODUCT
        + f'sweep {{ name: "F" dtypes: DTYPE_{dtype} }} sweep {{ name: "data" data {{ {data} }} }}'
    )
    assert 0 <= judge(text, sequential(right)).scores["c"]["margin"] <= 1
    assert judge(text, sequential(wrong)).cause == "values"


@pytest.mark.parametrize(
    ("kernel", "precision"), [(tf32, "tf32"), (sequential("float16"), "float16")]
)
def test_a_declared_precision_admits_it_and_still_rejects_a_wrong_kernel(judge, kernel, precision):
    assert judge(PRODUCT, kernel).cause == "values"
    assert judge(PRODUCT, kernel, precision=precision)
    assert judge(PRODUCT + f'setting {{ precision: "{precision}" }}', kernel)
    assert (
        judge(PRODUCT, lambda a, b: a[:, :-300] @ b[:-300], precision=precision).cause == "values"
    )


def test_a_plain_tolerance_replaces_the_bound(judge):
    assert judge(SQUARE, lambda x, bias: x * np.float32(2.02), rtol=0.011)
    assert judge(SQUARE, lambda x, bias: x * np.float32(2.02), rtol=0.009).cause == "values"
    assert judge(SQUARE + "setting { atol: 0.6 }", lambda x, bias: 2 * x + np.float32(0.5), rtol=0)


@pytest.mark.parametrize("threshold", [0.003, 1e9])
def test_thresholds_widen_the_bound_and_never_switch_it_off(judge, threshold):
    text = f"""op_name: "identity" size {{ name: "dims" ints: 9000 }}
        evaluation_criterion: DIFF1 evaluation_threshold: {threshold}"""

    def one_zeroed(x):
        return np.where(x == x.max(), np.float32(0), x)

    assert judge(text, lambda x: x.astype(np.float16).astype(np.float32))
    assert "1 of 9000 elements" in judge(text, one_zeroed).message


def test_a_good_kernel_costs_few_reference_runs_and_a_bad_one_all(judge):
    reference_calls.clear()
    assert judge('op_name: "exponential"', np.exp)
    assert reference_calls == [np.float64] * 2  # the case, and its rerun with other data
    assert judge('op_name: "exponential"', np.expm1).cause == "values"
    assert len(reference_calls) > 18 and np.float32 in reference_calls


def test_overflow_in_float32_is_accepted_and_clamping_is_not(judge):
    text = """op_name: "exponential" input { id: "x" shape { dims: 3 } value_f: [1, 60, 95] }
        evaluation_criterion: DIFF1 evaluation_threshold: 1e-5"""
    with np.errstate(all="ignore"):
        assert judge(text, lambda x: np.exp(x))
        assert judge(text, lambda x: np.exp(x) * np.exp(x) / np.exp(np.minimum(x, 80)))
        assert judge(text, lambda x: np.nan_to_num(np.exp(x))).cause == "values"
        assert judge(text, lambda x: np.exp(x) * np.float32([np.inf, 1, 1])).cause == "values"


@pytest.mark.parametrize("dtype", ["FLOAT", "INT8"])
def test_integer_inputs_and_a_reference_that_refuses_nan(judge, dtype):
    text = f"""op_name: "picky_sum" size {{ name: "k" ints: 60000 }}
        input {{ id: "x" dtype: DTYPE_{dtype}
            random_data {{ lower_bound: 0 upper_bound: 100 }} }}"""

    def total(x):
        return np.cumsum(x.astype(np.float32) / np.float32(7), axis=1, dtype=np.float32)[
            :, -1
        ].copy()

    assert judge(text, total)
    assert judge(text, lambda x: total(x[:, :-100])).cause == "values"


def test_integers_compare_exactly(judge):
    text = """op_name: "identity"
        input { id: "x" dtype: DTYPE_INT64 shape { dims: 1 } value_l: 9007199254740992 }
        evaluation_criterion: DIFF1 evaluation_threshold: 0.1"""
    assert "got 9007199254740993, expected 9007199254740992" in judge(text, lambda x: x + 1).message


def changed(index, by=1):
    def kernel(x, bias):
        y = 2 * x
        y[index] += by
        return y

    return kernel


def partly_written(x, bias, out):
    out[0][:, :5] = 2 * x[:, :5]


@pytest.mark.parametrize(
    ("kernel", "pattern"),
    [
        (partly_written, "never written, or only added to; only the last columns (3 of 8)"),
        (changed(np.s_[1:]), "only batch >= 1 (the last 7 of 8 rows)"),
        (lambda x, bias: x * np.arange(2, 10, dtype=x.dtype)[:, None], "own factor, from 1 to 4.5"),
        (changed(np.s_[:, -1]), "off by the constant 1; only the last column"),
        (lambda x, bias: 2 * x.T, "transposed"),
        (lambda x, bias: 3 * x, "scaled by 1.5"),
        (lambda x, bias: 0 * x, "all zero"),
        (lambda x, bias: np.roll(2 * x, 1), "shifted by one element"),
        (lambda x, bias: (2 * x).astype(np.float16).astype(np.float32), "float16 accuracy"),
    ],
)
def test_a_failure_names_its_pattern(judge, kernel, pattern):
    assert pattern in judge(SQUARE, kernel).message.partition("pattern: ")[2]


def test_a_column_that_is_right_by_chance_is_no_pattern():
    x = np.random.default_rng(0).standard_normal((9, 100), np.float32)
    x[4, [0, 30, 60]] = 0

    def kernel(x):
        return x * np.where(np.arange(9) == 4, 3, 2).astype(np.float32)[:, None]

    with pytest.raises(AssertionError, match="97 of 900 elements") as caught:
        opcase.assert_agrees(kernel, lambda x: 2 * x, x)
    assert "last columns" not in str(caught.value)


def test_a_quantiser_that_truncates_is_named():
    def quantised(x):
        return np.rint(x * 100).astype(np.int8)

    x = np.linspace(-1, 1, 77, dtype=np.float32)
    with pytest.raises(AssertionError, match="as from truncating"):
        opcase.assert_agrees(lambda x: (x * 100).astype(np.int8), quantised, x)


def test_a_failure_gives_the_count_and_the_first_and_worst_element(judge):
    text = 'op_name: "affine" input { id: "x" shape { dims: [1, 4] } value_f: [1, 2, 3, 4] }'
    lines = judge(text, changed(np.s_[0, 1:3], np.float32([0.5, 9]))).message.splitlines()
    assert lines[0] == "y: 2 of 4 elements are wrong"
    assert lines[1].startswith("  first at [0, 1]: got 4.5, expected 4, allowed ")
    assert lines[2].startswith("  worst at [0, 2]: got 15, expected 6, allowed ")


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (lambda x, bias: 2 * x.astype(float), "dtype"),
        (lambda x, bias: (2 * x).tobytes(), "dtype"),
        (lambda x, bias: (2 * x)[None], "shape"),
        (lambda x, bias: (x, x), "shape"),
        (lambda x, bias: None, "shape"),
    ],
)
@pytest.mark.parametrize("rows", [0, 2])
def test_shape_and_dtype_must_match_even_when_empty(judge, kernel, cause, rows):
    text = f'op_name: "affine" size {{ name: "rows" ints: {rows} }}'
    assert judge(text, lambda x, bias: 2 * x)
    assert judge(text, kernel).cause == cause


VECTOR = {"inputs": {"x": "float32[n]"}, "outputs": {"y": "float32[n]"}}
opcase.op(name="above", **VECTOR)(lambda x: np.where(x > 0.1, x, 0))
opcase.op(name="tail", **VECTOR)(lambda x: x * (1 + np.tanh(x)))
opcase.op(name="exceeds", inputs=VECTOR["inputs"], outputs={"y": "bool[n]"})(lambda x: x > 0.1)
ON_THE_EDGE = 'input { id: "x" shape { dims: 4 } value_f: [0.1, 0.35, -0.7, 0.9] }'


@pytest.mark.parametrize("criteria", ["", " evaluation_criterion: DIFF1 evaluation_threshold: 0"])
def test_a_jump_in_float32_excuses_its_own_element_alone(judge, criteria):
    text = f'op_name: "above" {ON_THE_EDGE}{criteria}'
    assert judge(text, lambda x: np.where(x > np.float32(0.1), x, np.float32(0)))
    assert judge(text, lambda x: np.where(x >= np.float32(0.1), x, np.float32(0)))
    assert "2 of 4 elements" in judge(text, lambda x: np.zeros_like(x)).message


def test_cancellation_in_the_reference_is_allowed_anywhere(judge):
    text = 'op_name: "tail" size { name: "n" ints: 500 } '
    text += 'input { id: "x" random_data { lower_bound: -10 upper_bound: -3 } }'
    assert judge(text, lambda x: x + x * np.tanh(x))
    assert judge(text, lambda x: np.zeros_like(x)).cause == "values"


def test_float64_is_held_to_twelve_digits(judge):
    text = 'op_name: "affine" input { id: "x" dtype: DTYPE_DOUBLE }'
    assert judge(text, lambda x, bias: 2 * x * (1 + 1e-14))
    assert judge(text, lambda x, bias: 2 * x * (1 + 1e-12)).cause == "values"


def test_cancellation_is_seen_in_a_single_element(judge):
    """The slope of x / sqrt(x² + eps), written as the difference of two nearly equal terms."""

    @opcase.op(**VECTOR)
    def slope(x):
        root = np.sqrt(x * x + 1e-6)
        return (1 - (x / root) ** 2) / root

    def textbook(x):
        scale = (x * x + np.float32(1e-6)) ** -0.5
        return scale - x * x * scale**3

    for seed in range(40):
        data = "random_data { lower_bound: 0.5 upper_bound: 3 }"
        text = f'op_name: "slope" input {{ id: "x" shape {{ dims: 1 }} {data} }} seed: {seed}'
        verdict = judge(text, textbook)
        assert verdict, verdict.message
        assert judge(text, lambda x: textbook(x) + np.float32(1e-4)).cause == "values"


def test_an_integer_from_floats_may_round_as_float32_does(judge):
    text = f'op_name: "exceeds" {ON_THE_EDGE}'
    assert judge(text, lambda x: x > np.float32(0.1))
    assert judge(text, lambda x: x >= np.float32(0.1))
    assert judge(text, lambda x: x > 0.5).cause == "values"


def test_a_loose_absolute_threshold_does_not_pass_zeros(judge):
    text = SQUARE + "evaluation_criterion: DIFF3_2 evaluation_threshold: 100"
    assert judge(text, lambda x, bias: 2 * x + np.float32(0.1))
    assert judge(text, lambda x, bias: 0 * x).cause == "values"


def test_where_an_outputs_strides_overlap_the_last_element_wins(judge):
    def by_rows(x, bias, out):
        for row in range(len(x)):
            out[0][row] = 2 * x[row]

    text = 'op_name: "affine" output { id: "y" shape { dims: [2, 3] dim_stride: [0, 1] } }'
    assert "may overlap" in judge(text, by_rows).warnings[0]
    assert judge(text, by_rows) and judge(text, lambda x, bias: 2 * x)


def test_written_values_keep_their_structure_on_the_rerun_with_other_data(judge):
    opcase.op(name="gaps", **VECTOR)(lambda x: np.abs(np.diff(x, prepend=x[0])))
    text = 'op_name: "gaps" input { id: "x" shape { dims: 4 } value_f: [1, 2, 4, 8] }'
    assert judge(text, lambda sorted_x: np.diff(sorted_x, prepend=sorted_x[0]))


opcase.op(name="quantise", inputs=VECTOR["inputs"], outputs={"q": "int32[n]"})(
    lambda x: np.rint(x / (np.abs(x).max() / 30000))
)
opcase.op(name="nearest", inputs=VECTOR["inputs"], outputs={"q": "int32[n]"})(lambda x: np.rint(x))


def test_rounding_may_tip_an_integer_that_is_nearly_a_tie(judge):
    def by_reciprocal(x, steps=30000):
        return np.rint(x * (np.float32(steps) / np.abs(x).max())).astype(np.int32)

    text = 'op_name: "quantise" size { name: "n" ints: 20000 }'
    assert judge(text, by_reciprocal)
    assert judge(text, lambda x: by_reciprocal(x, 30000.3)).cause == "values"


def test_an_exact_tie_must_be_broken_as_the_reference_does(judge):
    text = 'op_name: "nearest" input { id: "x" shape { dims: 3 } value_f: [0.2, 1.5, 2.5] }'
    message = judge(text, lambda x: np.floor(x + 0.5).astype(np.int32)).message
    assert "1 of 3 elements" in message and "an exact tie" in message
