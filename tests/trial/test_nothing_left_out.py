"""No check is lost to a test's size or dtype, or to a machine that ran out of memory."""

import numpy as np
import pytest

import opcase

LARGE = 'op_name: "abs" size { name: "dims" ints: [2100, 1024] }'
HALF = {"dtypes": ["float16"]}


def test_a_large_case_gets_fresh_data_and_another_placement(judge):
    answers = {}

    def by_memory(x):
        return np.abs(np.lib.stride_tricks.as_strided(x, x.shape, (4 * x.shape[1], 4)))

    stale = judge(LARGE, lambda x: answers.setdefault(x.shape, np.abs(x)).copy())
    assert stale.cause == "values" and "with other data" in stale.message
    assert "with strided buffers" in judge(LARGE, by_memory).message


def test_the_limit_on_rerun_elements_leaves_one_variation_of_each(cli, write):
    write("cases/a.prototxt", 'op_name: "abs"')
    kernel = "lambda x: abs(x) + (x.ctypes.data % 16 != 0)"
    write("mine.py", f'import opcase\nopcase.kernel("abs", "mine")({kernel})')
    run = cli("run", "--plugin=mine.py", "--max-rerun-elements=1")
    assert "with misaligned buffers" in run.failures["abs.a/mine"]


def test_reruns_that_would_be_over_the_memory_are_named(cli, write):
    write("cases/a.prototxt", 'op_name: "abs" size { name: "dims" ints: 20000 }')
    run = cli("run", "--max-memory=1M")
    assert run.code == 0 and "fresh-data did not run in 1 test: a second set" in run.out
    assert "strided" in run.tests["abs.a/numpy"]["not_run"]


def root(x):
    return np.sqrt(x.astype(np.float32)).astype(x.dtype)


@pytest.mark.parametrize(
    "declared", [HALF, {"where": "F == 'bfloat16'"}, {"dtypes": {"x": ["float16"]}, "guards": True}]
)
def test_a_case_without_a_dtype_reaches_a_16_bit_kernel(judge, declared):
    assert judge('op_name: "sqrt"', root, **declared)
    assert judge('op_name: "sqrt"', lambda x: x + x, **declared).cause == "values"


def test_what_was_written_for_float32_does_not_bind_it(judge):
    case = """op_name: "sqrt" input { id: "x" shape { dims: 2 } value_f: [2.0001, 3.0003] }
    output { id: "y" value_f: [1.41424892, 1.73213741] }
    evaluation_criterion: DIFF1 evaluation_threshold: 1e-6 setting { rtol: 1e-6 }"""
    assert judge(case, root, **HALF)


def test_an_index_type_is_chosen_too(judge):
    seen = set()

    def kernel(x, lengths):
        seen.add(lengths.dtype.name)
        return np.where(np.arange(x.shape[1]) < lengths[:, None], x, 0).sum(axis=1)

    assert judge('op_name: "ragged_sum"', kernel, dtypes={"I": ["int64"]}) and seen == {"int64"}


@pytest.mark.parametrize(
    "stated",
    [
        'input { id: "x" dtype: DTYPE_FLOAT }',
        'input { id: "x" shape { dims: 1 } value_h: "40800000" }',
        'input { id: "x" random_data { lower_bound: 1e9 upper_bound: 1e10 } }',
    ],
    ids=["a dtype", "bits", "values out of range"],
)
def test_a_case_that_needs_float32_is_still_skipped(judge, stated):
    assert judge(f'op_name: "sqrt" {stated}', root, **HALF).status == "skipped"


def test_shrinking_keeps_the_kernels_dtype(cli, write, tmp_path):
    write("cases/a.prototxt", 'op_name: "sqrt"')
    write("mine.py", 'import opcase\nopcase.kernel("sqrt", "mine", dtypes=["float16"])(abs)')
    run = cli("run", "--plugin=mine.py", "--shrink")
    assert run.tests["sqrt.a/mine"]["dtypes"] == "F=float16"
    (shrunk,) = tmp_path.glob("shrunk/sqrt/*")
    assert "DTYPE_HALF" in shrunk.read_text()


FAULTS = [
    (MemoryError(), "out-of-memory"),
    (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "out-of-memory"),
    (RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB"), "device"),
    (RuntimeError("CUDA error: an illegal memory access was encountered"), "device"),
]


@pytest.mark.parametrize("number", range(len(FAULTS)))
@pytest.mark.parametrize("good_runs", [0, 1, 2])
def test_a_fault_of_the_machine_in_any_run_of_the_reference_has_its_own_cause(number, good_runs):
    (error, cause), runs = FAULTS[number], []

    def total(x):
        runs.append(x)
        if len(runs) > good_runs:
            raise error
        return x.sum(1)

    name = f"starved_{number}_{good_runs}"
    opcase.op(name=name, inputs={"x": "float32[a, b]"}, outputs={"y": "float32[a]"})(total)
    verdict = opcase.make_case(name, a=50, b=4000).run(lambda x: x.cumsum(1)[:, -1])
    assert verdict.cause == cause and "the kernel was not judged" in verdict.message
    runs.clear()
    with pytest.raises(type(error)):
        opcase.assert_agrees(lambda x: x.sum(1), total, np.full((3, 99), 0.1, "f4"))


def test_a_reference_that_rejects_other_values_is_no_fault():
    x = np.linspace(1, 2, 99, dtype="f4")

    def only_these(given):
        if not np.array_equal(given, x):
            raise RuntimeError("not my values")
        return np.sqrt(given)

    opcase.assert_agrees(np.sqrt, only_these, x)
