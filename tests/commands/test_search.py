import pytest

import opcase
import toy  # noqa: F401 (declares the op of the shrunk cases)
from rerun_lines import rerun_arguments

KERNELS = """
    import os, time
    import numpy as np
    import opcase

    def right(x, lengths):
        return np.where(np.arange(x.shape[1]) < lengths[:, None], x, 0).sum(axis=1)

    def kernel(function):
        return opcase.kernel("ragged_sum", function.__name__)(function)

    kernel(right)

    @kernel
    def tile(x, lengths):
        return right(x, lengths) + (x.shape[1] > 32 and lengths.dtype == np.int64)

    @kernel
    def one_value(x, lengths):
        return right(x, lengths) + (x == 7).any(axis=1)

    @kernel
    def slow(x, lengths):
        with open("calls", "a") as calls:
            print(x.size, file=calls)
        time.sleep(2 * (x.size > 10_000))
        return tile(x, lengths)

    @kernel
    def crashes(x, lengths):
        return os.abort() if len(x) > 2 else right(x, lengths)

    @kernel
    def hangs(x, lengths):
        return time.sleep(1000) if len(x) > 2 else right(x, lengths)

    @kernel
    def flaky(x, lengths):
        with open("count", "a") as count:  # it is wrong on the first call of all processes
            count.write("x")
            return right(x, lengths) + (count.tell() == 1)
"""
LARGE = """op_name: "ragged_sum" size { name: "rows" ints: 32 } size { name: "cols" ints: 380 }
    input { id: "lengths" dtype: DTYPE_INT64 }"""


@pytest.fixture
def flags(write, toy_plugin):
    write("cases/large.prototxt", LARGE)
    return toy_plugin, f"--plugin={write('kernels.py', KERNELS)}", "--no-check=index-type"


def written(tmp_path):
    (path,) = (tmp_path / "shrunk").rglob("*.prototxt")
    return path, opcase.load(path)[0]


def test_shrinking_finds_the_edge_and_says_so(cli, flags, tmp_path):
    run = cli("shrink", "ragged_sum.large/tile", *flags)
    assert run.code == 0
    assert (
        "passes at cols=32, fails at cols=33" in run.out and "only with int64 (lengths)" in run.out
    )
    path, case = written(tmp_path)
    assert case.spec["x"].shape == (1, 33) and not case.inputs()["x"].any()
    assert len(path.read_text().splitlines()) < 30
    assert cli(*rerun_arguments(run.out)).code == 1


def test_shrinking_closes_in_on_a_value_wherever_it_is(cli, flags, write, tmp_path):
    values = [7 if at == 3 * 50 + 29 else 1 for at in range(5 * 50)]
    tensor = f'input {{ id: "x" shape {{ dims: [5, 50] }} value_f: {values} }}'
    case = write("a.prototxt", f'op_name: "ragged_sum" {tensor}')
    assert cli("shrink", case, *flags, "--backend=one_value").code == 0
    assert written(tmp_path)[1].inputs()["x"].tolist() == [[7]]


def test_a_slow_test_is_not_repeated_at_full_size(cli, flags, tmp_path):
    assert cli("shrink", "ragged_sum.large/slow", *flags, "--seconds=9").code == 0
    assert (tmp_path / "calls").read_text().split().count(str(32 * 380)) == 1


@pytest.mark.parametrize(("backend", "cause"), [("crashes", "crash"), ("hangs", "timeout")])
def test_crashes_and_hangs_shrink_from_a_run(cli, flags, tmp_path, backend, cause):
    assert cli("run", *flags, "--backend", backend, "--shrink", "--timeout=0.5").code == 1
    path, case = written(tmp_path)
    assert case.spec["x"].shape[0] == 3 and case.spec["x"].size <= 3
    (again,) = cli("run", path, *flags, "--backend", backend, "--timeout=0.5").tests.values()
    assert again["cause"] == cause


@pytest.mark.parametrize(
    ("test", "words"),
    [
        ("large/right", "passes"),
        ("large/flaky", "is flaky"),
        ("larg/tile", "did you mean ragged_sum.large/tile"),
    ],
)
def test_what_cannot_be_shrunk_says_why(cli, flags, tmp_path, test, words):
    run = cli("shrink", f"ragged_sum.{test}", *flags)
    assert run.code == 2 and words in run.out and not (tmp_path / "shrunk").exists()


def test_a_spent_budget_still_gives_a_failing_file(cli, flags):
    run = cli(
        "shrink",
        "cases/large.prototxt",
        *flags,
        "--backend=tile",
        "--seconds=0",
        "-o",
        "out.prototxt",
    )
    assert "stopped by the time budget" in run.out
    assert cli("run", "out.prototxt", *flags, "--backend=tile").code == 1


def test_fuzzing_is_seeded_and_saves_a_shrunk_failure(cli, flags, tmp_path):
    command = ["fuzz", "ragged_sum", *flags, "--count=150", "--seed=3"]
    first = cli(*command, "--backend=tile")
    assert first.code == 1 and "1 distinct failure" in first.out
    assert written(tmp_path)[1].spec["x"].shape == (1, 33)
    assert cli(*command, "--backend=tile").out == first.out
    clean = cli(*command, "--backend=right")
    assert clean.code == 0 and "150 passed" in clean.out


def test_fuzzing_draws_what_a_narrow_kernel_declares(cli, write):
    plugin = write(
        "narrow.py",
        """
        import opcase
        from opcase_kernels.normalization.numpy_kernel import rms_norm

        where = "len(rows) == 1 and rows[0] % 48 == 0 and cols in (768, 1280) and weight.present"

        @opcase.kernel("rms_norm", "narrow", dtypes=["float64"], strides=False, where=where)
        def kernel(x, weight, *, eps):
            return rms_norm(x, weight, eps=eps)
        """,
    )
    run = cli("fuzz", "rms_norm", "--plugin", plugin, "--count=10", "--seed=1")
    assert "10 cases (10 passed)" in run.out


def test_a_reference_that_raises_is_shrunk_without_an_internal_error(cli, write):
    source = """
        import opcase

        @opcase.op(inputs={"x": "float32[n]"}, outputs={"y": "float32[n // 2]"})
        def pairs(x):
            return x.reshape(-1, 2).sum(1)
    """
    write("op.py", source)
    write("cases/odd.prototxt", 'op_name: "pairs" size { name: "n" ints: 9 }')
    run = cli("shrink", "cases/odd.prototxt", "--plugin=op.py", "--backend=reference")
    assert run.code == 0 and "passes at n=2, fails at n=3" in run.out, run.out
