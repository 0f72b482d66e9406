"""The tests that --thorough derives: their names, what is left out, and what is declined."""

import itertools

import numpy as np
import pytest

import opcase
from rerun_lines import rerun_arguments

PLUGIN = """
import numpy as np
import opcase

@opcase.op(inputs={"x": "float32[rows, cols]"}, outputs={"y": "float32[rows]"})
def total(x):
    return x.sum(axis=1)

@opcase.kernel("total", "mine", DECLARED)
def kernel(x):
    BODY
    return x.sum(axis=1, dtype=np.float64).astype(x.dtype)
"""


@opcase.op(inputs={"x": "float16[n]", "dy": "float16[n]"}, outputs={"dx": "float16[n]"})
def through_tanh(x, dy):
    return dy * (1 - np.tanh(x) ** 2)


@opcase.op(inputs={"x": "float32[rows, 3]"}, outputs={"y": "float32[rows]"})
def leading_two(x):
    return x[:, :2].sum(axis=1)


@opcase.op(inputs={"x": "float32[rows, 3]"}, outputs={"y": "float32[rows]"})
def first_two(x):
    return (x * np.array([1, 1, 0], x.dtype)).sum(axis=1)


@pytest.fixture
def total(write):
    """Writes a kernel of a small op and a case for it, and gives the flag that loads it."""

    def plugin(body="", declared=""):
        write("cases/small.prototxt", 'op_name: "total"')
        write("mine.py", PLUGIN.replace("DECLARED", declared).replace("BODY", body))
        return "--plugin=mine.py"

    return plugin


def listed(cli, *flags, **options):
    lines = cli("run", *flags, "--gtest_list_tests", **options).out.splitlines()
    return [line.strip().partition("/")[0] for line in lines if line.startswith("  ")]


def test_a_right_kernel_passes_all_of_them_in_little_memory(total, cli, tmp_path):
    """The kernel notes the peak, since a child's ru_maxrss starts from that of its parent."""
    body = 'open("status", "w").write(open("/proc/self/status").read())'
    run = cli("run", total(body), "--thorough", "--in-process", "--fail-on-skip")
    assert run.code == 0 and "total.thorough_x_past_2e31_along_axis_0/mine" in run.passed
    peak = (tmp_path / "status").read_text().partition("VmHWM:")[2].split()[0]
    assert int(peak) < 1 << 20  # in KiB


def test_names_are_the_same_however_they_are_asked_for(cli, run_pytest, total, write, tmp_path):
    names = listed(cli, total(), "--thorough", env={"PYTHONHASHSEED": "1"})
    assert len(names) == len(set(names)) > 50
    assert listed(cli, total()) == ["small"]
    write("cases/another.prototxt", 'op_name: "total" size { name: "rows" ints: 1 }')
    write("pyproject.toml", '[tool.opcase]\nthorough = true\nplugins = ["mine.py"]')
    assert listed(cli, env={"PYTHONHASHSEED": "2"}) == ["another", *names]
    (tmp_path / "pyproject.toml").unlink()
    flags = ["--opcase-plugin=mine.py", "--opcase-thorough", "--collect-only", "-q"]
    _, collected = run_pytest("cases", *flags)
    ids = [line.partition("::total.")[2] for line in collected.splitlines() if "::" in line]
    assert sorted(ids) == sorted(f"{name}/mine" for name in ["another", *names])


def test_they_stay_inside_what_the_kernel_declares(cli, total):
    declared = 'where="cols % 64 == 0 and rows < 5000", unsupported=["non-finite", "zero-strides"]'
    names = " ".join(listed(cli, total(declared=declared), "--thorough"))
    assert "size_cols_65600" in names and "size_rows_4099" in names and "reversed" in names
    assert not any(word in names for word in ("rows_65543", "nan", "inf", "expanded"))


def test_a_derived_failure_has_a_rerun_line_and_shrinks(cli, total):
    plugin = total("x = x[:, :1024]")
    run = cli("run", plugin, "--thorough", "--gtest_filter=*size_cols_4099*")
    rerun = rerun_arguments(run.out)
    assert cli(*rerun).failed == ["total.thorough_size_cols_4099/mine"]
    shrunk = cli(*rerun, "--shrink")
    assert "passes at cols=1024, fails at cols=1025" in shrunk.out
    assert len(cli("run", "shrunk", plugin).failed) == 1


def test_fuzzing_draws_them_too(cli, total):
    plugin = total("assert min(x.strides) >= 0")
    run = cli("fuzz", "total", plugin, "--seed=1", "--count=200", "--max-failures=1")
    assert run.code == 1 and "AssertionError" in run.out
    assert len(cli("run", "shrunk", plugin).failed) == 1


def test_what_would_be_too_slow_or_too_large_is_left_out_and_counted(cli, write):
    plugin = """
    import numpy as np
    import opcase

    @opcase.op(inputs={"x": "float32[n]"}, outputs={"y": "float32[n]"})
    def ranks(x):
        assert len(x) < 20000, "the reference was run blind"
        return (x[:, None] > x).astype(x.dtype).sum(axis=1)

    opcase.kernel("ranks", "mine")(lambda x: np.searchsorted(np.sort(x), x).astype(x.dtype))
    """
    write("cases/small.prototxt", 'op_name: "ranks"')
    flags = ["--max-memory=300M", "--fail-on-skip", "--gtest_filter=*_1031/*:*_65543/*"]
    run = cli("run", "--plugin", write("mine.py", plugin), "--thorough", *flags)
    assert (run.code, run.skipped) == (0, ["ranks.thorough_size_n_65543/mine"])
    assert "its reference would need more than --max-memory" in run.out
    assert "Note: 1 derived test left out" in run.out


def test_an_axis_that_follows_a_large_one_is_not_run_blind(cli, write):
    plugin = """
    import numpy as np
    import opcase

    @opcase.op(
        inputs={"x": "float32[n]", "w": "float32[m]"},
        outputs={"y": "float32[m]"},
        where=["m <= n"],
        defaults={"n": 5, "m": 3},
    )
    def ranks(x, w):
        assert x.size * w.size < 10**8, "the reference was run blind"
        return (w[:, None] > x).astype(x.dtype).sum(axis=1)
    """
    write("cases/small.prototxt", 'op_name: "ranks"')
    flags = ["--backend=reference", "--max-memory=300M", "--gtest_filter=*_m_1048583/*"]
    run = cli("run", "--plugin", write("mine.py", plugin), "--thorough", *flags)
    assert len(run.skipped) == 1 and "its reference would" in run.out, run.out


def test_what_the_kernel_would_take_minutes_for_is_left_out(cli, total):
    plugin = total("import time; assert x.size < 10**5; time.sleep(x.size / 4000)")
    run = cli("run", plugin, "--thorough", "--gtest_filter=*_cols_1048583/*")
    assert len(run.skipped) == len(run.tests) == 1 and "the kernel would take over 60 s" in run.out


def test_an_op_whose_default_data_is_invalid_starts_from_its_case(cli, write):
    plugin = """
    import numpy as np
    import opcase

    @opcase.op(inputs={"x": "float32[n]"}, outputs={"y": "float32[n]"})
    def root(x):
        return np.sqrt(x)

    opcase.kernel("root", "mine")(lambda x: np.sqrt(x) * np.float32(len(x) < 4096))
    """
    data = "random_data { lower_bound: 1 upper_bound: 2 }"
    write("cases/small.prototxt", f'op_name: "root" input {{ id: "x" {data} }}')
    flags = ["--thorough", "--gtest_filter=*_1031/*:*_4099/*", "--no-check=history"]
    run = cli("run", "--plugin", write("mine.py", plugin), *flags)
    assert run.passed == ["root.thorough_size_n_1031/mine"]
    assert run.failed == ["root.thorough_size_n_4099/mine"]


def test_every_three_values_of_the_parameters_meet():
    from opcase.generate.catalogue import Catalogue
    from opcase.ops.declare import find_op
    from opcase.options import Options
    from opcase.session.plugins import find_kernel

    @opcase.op(inputs={"x": "float32[n]"}, outputs={"y": "float32[n]"})
    def switchboard(x, *, a=False, b=False, c=False, d=False, e=False, count=1):
        return x

    opcase.kernel("switchboard", "mine")(lambda x, **params: x)
    catalogue = Catalogue(find_kernel(find_op("switchboard"), "mine"), Options())
    calls = [v.recipe.plan.params for n, v in catalogue.variations.items() if "combination" in n]
    values = {**dict.fromkeys("abcde", (False, True)), "count": (1, 2, 3)}
    assert len(calls) < 40
    for names in itertools.combinations(values, 3):
        seen = {tuple(call[name] for name in names) for call in calls}
        assert seen == set(itertools.product(*(values[name] for name in names)))


def test_negative_strides_index_a_cases_values_from_their_end(load, judge):
    case = """op_name: "identity"
    input { id: "x" dtype: DTYPE_FLOAT shape { dims: [2, 2] dim_stride: [-3, 1] }
            value_f: [1, 2, 0, 3, 4] }"""
    assert load(case)[0].inputs()["x"].tolist() == [[3, 4], [1, 2]]
    assert judge(case, lambda x: x.copy())
    assert judge(case, lambda x: x[::-1].copy()).cause == "values"
    assert judge(case, lambda x: x.copy(), unsupported=["negative-strides"]).status == "skipped"


@pytest.mark.parametrize(
    ("values", "kernel", "passes"),
    [
        # The last column is multiplied by zero. Whether its NaN spreads is left to the kernel.
        ("[1, 2, nan]", lambda x: x[:, :2].sum(axis=1), True),
        ("[1, 2, inf]", lambda x: x[:, :2].sum(axis=1) + 0 * x[:, 2], True),
        ("[1, 2, nan]", lambda x: x[:, 0].copy(), False),
        # NaN that counts must not vanish, and an infinity that counts must stay one.
        ("[nan, 2, 3]", lambda x: np.nansum(x[:, :2], axis=1), False),
        ("[nan, 2, 3]", lambda x: x[:, :2].sum(axis=1), True),
        ("[inf, 2, 3]", lambda x: x[:, :2].sum(axis=1), True),
        ("[inf, 2, 3]", lambda x: x[:, :2].sum(axis=1) + x[:, 0] - x[:, 0], False),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_non_finite_inputs_count_only_where_they_have_a_meaning(judge, values, kernel, passes):
    case = f"""op_name: "first_two" thorough: true
    input {{ id: "x" shape {{ dims: [1, 3] }} value_f: {values} }}"""
    assert bool(judge(case, kernel)) == passes


@pytest.mark.parametrize(("values", "passes"), [("[inf, 2, inf]", True), ("[inf, 2, 3]", False)])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_infinity_may_become_nan_only_beside_one_that_is_masked(judge, values, passes):
    case = f"""op_name: "leading_two" thorough: true
    input {{ id: "x" shape {{ dims: [1, 3] }} value_f: {values} }}"""
    assert bool(judge(case, lambda x: x[:, :2].sum(axis=1) + 0 * x.max(axis=1))) == passes


@pytest.mark.parametrize(("saturated_from", "passes"), [(5, True), (1, False)])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_infinity_times_a_factor_that_rounds_to_zero_may_be_nan(judge, saturated_from, passes):
    def kernel(x, dy):
        return dy * np.where(x < saturated_from, 1 - np.tanh(x) ** 2, x.dtype.type(0))

    case = """op_name: "through_tanh" thorough: true
    input { id: "x" shape { dims: 2 } value_f: [1, 5] }
    input { id: "dy" shape { dims: 2 } value_f: [inf, inf] }"""
    assert bool(judge(case, kernel)) == passes


@pytest.mark.parametrize(("limit", "passes"), [(np.inf, True), (1e30, False)])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_infinite_incoming_gradient_may_give_nan_but_must_not_vanish(judge, limit, passes):
    def kernel(x, dy):
        s, dy = 1 / (1 + np.exp(-x)), dy.clip(-limit, limit)
        return dy * s + dy * x * s - dy * x * s * s

    case = """op_name: "silu_backward" thorough: true
    input { id: "x" shape { dims: 2 } value_f: [1, 2] }
    input { id: "dy" shape { dims: 2 } value_f: [inf, 1] }"""
    assert bool(judge(case, kernel)) == passes


def test_a_kernel_that_declines_large_values_meets_none_in_many_short_rows(cli, write):
    plugin = """
    import numpy as np
    import opcase

    @opcase.kernel("layer_norm", "mine", dtypes=["float32"], unsupported=["large-values"])
    def one_pass(x, weight, bias, *, eps):
        mean = x.mean(-1, keepdims=True)
        y = (x - mean) / np.sqrt((x * x).mean(-1, keepdims=True) - mean * mean + eps)
        return y if weight is None else y * weight
    """
    flags = ["--thorough", "--no-check=reruns", "--gtest_filter=*_size_rows_0_4099/*"]
    run = cli("run", "layer_norm", "--plugin", write("mine.py", plugin), *flags)
    assert (run.code, len(run.passed)) == (0, 1), run.out


@pytest.mark.parametrize(
    ("declared", "words"),
    [
        ({"unsupported": ["negative-stride"]}, "did you mean negative-strides"),
        ({"unsupported": "concurrency"}, "take lists"),
        ({"configs": {"BLOCK": 32}}, "configs takes lists of values"),
        ({"configs": {"TILE": [32]}}, "TILE, which the function does not take"),
    ],
)
def test_a_wrong_declaration_is_refused(declared, words):
    with pytest.raises(opcase.UsageError, match=words):
        opcase.kernel("first_two", "misdeclared", **declared)(lambda x, *, BLOCK=1: x)


def test_a_c_kernel_gets_thread_counts_and_reversed_tensors_and_can_decline(cli, write):
    source = """
    #include <math.h>
    #include <opcase.h>

    static OpcaseStatus magnitude(OpcaseCall *call) {
      const OpcaseTensor *x = call->inputs[0], *y = call->outputs[0];
      int64_t count = call->threads > 2 ? x->shape[0] / call->threads * call->threads : x->shape[0];
      for (int64_t i = 0; i < count; i++)
        ((float *)y->data)[i * y->strides[0]] = fabsf(((float *)x->data)[i * x->strides[0]]);
      return OPCASE_OK;
    }
    #define FLAT "len(dims) == 1 and F == 'float32'"
    OPCASE_LIBRARY({"abs", "any", magnitude, FLAT, OPCASE_STRIDES},
                   {"abs", "few", magnitude, FLAT, OPCASE_STRIDES | OPCASE_NO_THREAD_COUNTS})
    """
    write("cases/a.prototxt", 'op_name: "abs" input { id: "x" shape { dims: 5 dim_stride: -2 } }')
    flags = ["--thorough", "--gtest_filter=*.a/*", "--no-check=history"]
    run = cli("run", "--library", write("k.c", source), *flags, env={"OMP_NUM_THREADS": "1"})
    assert run.passed == ["abs.a/few"]
    assert "set the flag OPCASE_NO_THREAD_COUNTS" in run.failures["abs.a/any"]


def test_an_output_whose_size_depends_on_the_data_meets_no_unlisted_nan(cli, write):
    plugin = """
        import numpy as np
        import opcase

        @opcase.op(inputs={"x": "float32[n]"}, outputs={"y": "float32[?]"})
        def positives(x):
            return x[x > 0]

        opcase.kernel("positives", "keeps_nan")(lambda x: x[~(x <= 0)])
    """
    write("cases/a.prototxt", 'op_name: "positives"')
    write(
        "cases/b.prototxt",
        'op_name: "positives" thorough: true input { value_f: [1, -inf, 2, 0, 3] }',
    )
    run = cli("run", "--plugin", write("p.py", plugin), "--thorough", "-k", "not size")
    assert run.code == 0, run.out
    assert "positives.thorough_x_0_prefix_row/keeps_nan" in run.passed


@pytest.mark.parametrize(("sign", "passes"), [(-1, True), (1, False)])
def test_infinity_times_a_difference_may_be_nan_but_not_times_a_product(judge, sign, passes):
    def gained(x, gain):
        return (x - x.mean() if sign < 0 else x * x.mean()) * gain

    def term_by_term(x, gain):
        with np.errstate(invalid="ignore"):
            return x * gain - x.mean() * gain if sign < 0 else gained(x, gain) + (gain - gain)

    opcase.op(inputs={"x": "float32[n]", "gain": "float32[n]"}, outputs={"y": "float32[n]"})(gained)
    case = """op_name: "gained" thorough: true
    input { id: "x" shape { dims: 3 } value_f: [1, 2, 6] }
    input { id: "gain" shape { dims: 3 } value_f: [inf, 1, inf] }"""
    assert bool(judge(case, term_by_term)) == passes


def test_an_op_whose_name_is_no_identifier_has_derived_tests_and_guards(cli, write):
    plugin = """
        import opcase

        @opcase.op(name="lib::my-neg", inputs={"x": "float32[n]"}, outputs={"y": "float32[n]"})
        def negative(x):
            return -x

        opcase.kernel("lib::my-neg", "mine")(lambda x: -x)
    """
    write("cases/a.prototxt", 'op_name: "lib::my-neg"')
    flags = ["--plugin", write("p.py", plugin)]
    run = cli("run", *flags, "--thorough", "-k", "not size")
    assert run.code == 0 and len(run.passed) > 5, run.out
    name, message = next(iter(cli("guards", *flags).failures.items()))
    assert name.startswith("lib__my_neg.guard_")
    assert cli(*rerun_arguments(message)).failed == [name]
