"""Levels of rounding, codes of 8 bits, declarations, and doubts about a verdict."""

import re

import ml_dtypes
import numpy as np
import pytest

from judging import BFLOAT16, Trial, normal, truncated, uniform, wide
from opcase.arrays.grid import Grid
from opcase.errors import DeclarationError

E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)


def slope_of_tanh(x, dy):
    return dy * (1 - np.tanh(x) ** 2)


KERNELS = {
    "once": lambda x, dy: slope_of_tanh(wide(x), wide(dy)),
    "fused": lambda x, dy: dy * slope_of_tanh(wide(x), 1).astype(x.dtype),
    "stepwise": lambda x, dy: dy * (1 - np.tanh(x) * np.tanh(x)),
}


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
@pytest.mark.parametrize("level", KERNELS)
def test_the_tightest_level_is_reported_and_can_be_pinned(dtype, level):
    trial = Trial(slope_of_tanh, normal(2000, dtype, sigma=2), normal(2000, dtype, seed=1))
    assert trial.result(KERNELS[level]).extras["rounding"] == {"y": level}
    levels = list(KERNELS)
    for pinned in levels[levels.index(level) :]:
        assert trial.passes(KERNELS[level], rounding=pinned)
    for pinned in levels[: levels.index(level)]:
        message = trial.result(KERNELS[level], rounding=pinned).message
        assert f'it meets rounding="{level}", but is held to "{pinned}"' in message
    assert trial.cause(lambda x, dy: KERNELS[level](x, dy) * np.float32(1.02)) in (
        "values",
        "drift",
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_the_grid_rounds_as_the_type_does(dtype):
    grid = Grid.of(dtype)
    values = np.float32(normal(5000) * np.exp2(uniform(5000, -30, 6)))
    assert np.array_equal(grid.nearest(wide(values)), wide(values.astype(dtype)))


def to_codes(x):
    return x / np.abs(x).max(1, keepdims=True) * 448


def test_a_float8_output_must_be_the_nearest_code():
    trial = Trial(to_codes, normal((4, 999)), dtype=E4M3)
    assert trial.passes(lambda x: x * (np.float32(448) / np.abs(x).max(1, keepdims=True)))
    assert trial.cause(lambda x: to_codes(x) * np.float32(0.999)) == "values"
    assert trial.cause(lambda x: to_codes(x).astype(ml_dtypes.float8_e5m2)) == "values"


def test_a_code_may_come_from_the_16_bit_arithmetic_of_its_inputs():
    trial = Trial(to_codes, normal((4, 999), BFLOAT16), dtype=E4M3)
    assert trial.passes(to_codes) and trial.cause(to_codes, rounding="once") == "values"
    assert trial.cause(lambda x: to_codes(wide(x)) * 0.96) == "values"
    assert (
        trial.cause(lambda x: (np.float32(to_codes(x)).view("u4") >> 20 << 20).view("f4"))
        == "values"
    )


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
@pytest.mark.parametrize("factor", [1, 2, 1 / 2, 1 / 64])
def test_a_power_of_two_scale_is_exact(dtype, factor):
    def scale(x):
        return np.exp2(np.floor(np.log2(np.abs(x).max(1))) - 2)

    trial = Trial(scale, normal((64, 32), dtype), dtype=ml_dtypes.float8_e8m0fnu)
    assert trial.cause(lambda x: scale(wide(x)) * factor) == ("" if factor == 1 else "values")


def to_int8(x):
    return np.rint(x * 127 / np.abs(x).max(1, keepdims=True))


@pytest.mark.parametrize("rounding", ["once", "stepwise"])
def test_an_int8_code_may_tip_a_tie_that_a_reciprocal_moves(rounding):
    x = uniform((200, 40), -1, 1, BFLOAT16)
    x[:, 0] = uniform(200, 1, 2)
    x[:, 1] = x[:, 0] / 2
    trial = Trial(to_int8, x, dtype=np.int8)

    def by_reciprocal(x, last=np.rint, steps=127):
        x = np.float32(x)
        return last(x * (1 / (np.abs(x).max(1, keepdims=True) / np.float32(steps))))

    assert (by_reciprocal(x) != trial.expected).any()
    assert trial.passes(by_reciprocal, rounding=rounding)
    assert trial.cause(lambda x: by_reciprocal(x, np.trunc), rounding=rounding) == "values"
    assert trial.cause(lambda x: by_reciprocal(x, steps=124.5), rounding=rounding) == "values"


def test_an_int8_code_may_come_from_16_bit_steps_unless_it_is_pinned():
    trial = Trial(to_int8, normal((50, 400), BFLOAT16), dtype=np.int8)

    def stepwise(x):
        scaled = x * (127 / np.abs(x).max(1, keepdims=True)).astype(x.dtype)
        return np.rint(wide(scaled)).clip(-127, 127)

    assert trial.passes(stepwise) and trial.cause(stepwise, rounding="once") == "values"


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_an_int8_tie_after_exact_steps_follows_the_reference(dtype):
    trial = Trial(lambda x: np.rint(x / 0.5), dtype([0.25, 1.25, 0.3]), dtype=np.int8)
    assert "an exact tie" in trial.result(lambda x: np.floor(2 * x + 0.5)).message


def test_a_near_tie_in_a_sort_may_swap_but_not_repeat():
    x = np.float32([5, 1, np.nextafter(1, 2, dtype="f4"), 3, np.nextafter(3, 4, dtype="f4")])
    trial = Trial(lambda x: np.argsort(x), x, dtype=np.int64)
    assert trial.passes(lambda x: [2, 1, 3, 4, 0]) and trial.passes(lambda x: [2, 1, 4, 3, 0])
    assert trial.cause(lambda x: [1, 1, 3, 4, 0]) == "values"


def standardised(x):
    return (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("mean", [0, 300])
def test_a_reference_that_casts_to_float32_is_noticed_and_the_kernel_not_blamed(dtype, mean):
    x = normal((6, 200), dtype, mean)
    trial = Trial(lambda x: standardised(x.astype(np.float32)).astype(x.dtype), x)
    result = trial.result(lambda x: standardised(wide(x)))
    assert result.status == "passed", result.message
    assert "the reference loses precision" in result.warnings[0]
    assert trial.result(lambda x: standardised(wide(x)) * 1.02).cause == "values"
    assert not Trial(standardised, x).result(standardised).warnings


@pytest.mark.extras
def test_a_jax_reference_without_x64_is_noticed():
    import jax.numpy as jnp

    trial = Trial(lambda x: standardised(jnp.asarray(x)), normal((6, 200), mean=300))
    result = trial.result(lambda x: standardised(wide(x)))
    assert result.status == "passed" and "x64" in result.warnings[0]


@pytest.mark.parametrize(("terms", "warns"), [(400_000, False), (2_000_000, True)])
def test_a_bound_that_is_a_large_share_of_the_value_warns(terms, warns):
    trial = Trial(lambda x: x.sum(), np.full(terms, 0.1, np.float32))
    result = trial.result(lambda x: x.reshape(-1, 4).cumsum(0)[-1].sum())
    assert result.status == "passed"
    assert ["a pass says little" in warning for warning in result.warnings] == [True] * warns


def test_a_very_loose_bound_warns_even_of_an_exact_kernel():
    trial = Trial(lambda x: x.sum(), np.full(1 << 21, 0.1, np.float32))
    assert "a pass says little" in trial.result(lambda x: wide(x).sum()).warnings[0]
    assert not trial.result(lambda x: wide(x).sum(), unchecked=["weak"]).warnings


def coarse_silu(x):
    """Through a tanh with eleven good bits."""
    half = np.float32(x) / 2
    return half + half * np.float32(np.tanh(half).astype(np.float16))


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_an_approximate_function_can_be_declared_for_an_output_or_a_dtype(dtype):
    trial = Trial(lambda x: x / (1 + np.exp(-x)), normal(3000, dtype, sigma=2))
    name = np.dtype(dtype).name
    for extra in (1e-3, {"y": 1e-3}, {name: 1e-3}):
        assert trial.passes(coarse_silu, extra_atol=extra, rounding="once")
    assert trial.cause(coarse_silu, extra_atol={"float16": 1e-3}, rounding="once") == "values"
    assert trial.cause(lambda x: coarse_silu(x) * 1.01, extra_atol=1e-3) in ("values", "drift")


def test_the_advice_is_the_narrowest_declaration():
    trial = Trial(lambda x: np.exp(x), normal(500))
    message = trial.result(lambda x: truncated(np.exp(x))).message
    assert "bfloat16 accuracy" in message and "extra_rtol" in message and "precision" not in message


HALF = (
    'op_name: "affine" input { id: "x" dtype: DTYPE_BFLOAT16 shape { dims: [9, 99] } } '
    'param { name: "scale" floats: 1.3125 } '
)


def twice_rounded(x, bias):
    return x + x * x.dtype.type(0.3125)


def cut_short(x, bias):
    return truncated(wide(x) * 1.3125)


def test_a_case_declares_the_same_and_wins_over_the_kernel(judge):
    assert judge(HALF, twice_rounded).rounding == {"y": "fused"}
    assert judge(HALF + 'setting { rounding: "once" }', twice_rounded).cause == "values"
    assert judge(HALF + 'setting { rounding: "fused" }', twice_rounded, rounding="once")
    assert judge(HALF + "setting { truncates: true }", cut_short)
    assert judge(HALF + "setting { truncates: false }", cut_short, truncates=True).cause == "drift"
    assert judge(HALF + 'setting { extra_rtol: 0.01 extra_for: "y" }', cut_short)
    assert (
        judge(HALF + 'setting { extra_rtol: 0.01 extra_for: "float16" }', cut_short).cause
        == "drift"
    )


@pytest.mark.parametrize(
    ("declared", "setting", "words"),
    [
        ({"rounding": "onse"}, 'rounding: "onse"', "unknown rounding onse.*once"),
        ({"extra_atol": -1}, "extra_atol: -1", "finite numbers"),
        ({"extra_rtol": {"y": np.inf}}, "extra_rtol: inf", "finite numbers"),
        ({"extra_atol": {"x": 1}}, 'extra_for: "x"', "unknown .* x"),
    ],
)
def test_a_bad_declaration_is_named(judge, declared, setting, words):
    with pytest.raises(DeclarationError, match=words):
        judge(HALF, cut_short, **declared)
    verdict = judge(f"{HALF} setting {{ {setting} }}", cut_short)
    assert verdict.cause == "case" and re.search(words, verdict.message)


def test_reports_give_the_level_and_a_shrunk_case_keeps_its_declarations(cli, write):
    source = """
        import opcase

        @opcase.kernel("silu", "mine")
        def silu(x):
            import numpy as np
            return x * (1 / (1 + np.exp(-x.astype("f4")))).astype(x.dtype)
    """
    case = 'op_name: "silu" input { id: "x" dtype: DTYPE_HALF shape { dims: 99 } } '
    plugin = write("mine.py", source)
    run = cli("run", write("a.prototxt", case), "--plugin", plugin)
    assert run.tests["silu.a/mine"]["y_rounding"] == "fused" and "rounding fused" in run.out
    pinned = write("b.prototxt", case + 'setting { rounding: "once" extra_atol: 1e-9 }')
    cli("shrink", pinned, "--plugin", plugin, "-o", "small.prototxt")
    small = pinned.with_name("small.prototxt").read_text()
    assert 'rounding: "once"' in small and "extra_atol: 1e-09" in small


@pytest.mark.parametrize("view", [np.asanyarray, np.asarray], ids=["traced", "untraced"])
def test_attention_may_round_its_scores_twice(view):
    def weighted(scores, v):
        weights = np.exp(scores - scores.max(1, keepdims=True))
        return weights / weights.sum(1, keepdims=True) @ v

    def eager(q, k, v):
        scores = (wide(q) @ wide(k).T).astype(q.dtype)
        return weighted(wide((wide(scores) * 0.13).astype(q.dtype)), wide(v))

    q, k, v = (normal((128, 64), BFLOAT16, sigma=s, seed=i) for i, s in enumerate((6, 1, 1)))
    trial = Trial(lambda q, k, v: weighted(0.13 * view(q) @ view(k).T, view(v)), q, k, v)
    assert trial.passes(eager) and trial.cause(eager, rounding="once") == "values"
    assert trial.cause(lambda q, k, v: eager(q, k[:-1], v[:-1])) == "values"
