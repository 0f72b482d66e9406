"""Every planted bug is caught for the right reason, and the same code without it passes."""

import os
import random
from functools import cache

import pytest

from faults import FAULTS, ZOO
from opcase.case.discovery import case_files
from opcase.options import Options
from opcase.schedule.executor import Schedule
from opcase.schedule.pool import Pool

pytestmark = pytest.mark.slow

PLUGINS = sorted({fault.plugin for fault in FAULTS})
# For faults that few cases show: part of the name of those that do. They are tried first, and the
# others after them, so a stale entry only costs time.
LIKELY_CASES = {
    "attention_causal_off_by_one": "decoding",
    "attention_finite_mask_value": "no_keys",
    "conv_channel_tail": "_C33_",
    "conv_dw_empty_batch": "_N0_",
    "conv_gemm_unguarded": "gemm_filter_sizes_rank_down",
    "conv_same_pads_before": "PAD_SAME",
    "conv_sizes_as_int32": "shapes_groups",
    "conv_winograd_edge": "winograd_float16_I",
    "fft_odd_length_nyquist": "resized",
    "mi_always_overwrites": "no_overwrite_ans_grad",
    "mi_biased_exp_when_long": "long_square",
    "mi_cleared_before_refusing": "refusals",
    "mi_inverted_ans_unwritten": "inverted",
    "mi_no_range_guard": "out_of_range",
    "mi_range_checked_in_32_bits": "out_of_range",
}
# The plugins whose ops have thousands of cases. Their sound kernels run every seventh.
SAMPLED = [ZOO / f"{name}.py" for name in ("compiled", "convolution", "mutual_information")]


def test_the_zoo_is_large_and_its_names_are_distinct():
    backends = {fault.backend for fault in FAULTS}
    assert len(backends) == len(FAULTS) >= 40
    assert backends >= LIKELY_CASES.keys()


@pytest.fixture(scope="module")
def pool():
    """A pool, rather than the command, so that a run can stop at the right failure."""
    options = Options(
        plugins=tuple(map(str, PLUGINS)),
        backends=tuple(fault.backend for fault in FAULTS),
        unchecked=frozenset(["gradient", "weak"]),
    )
    with Pool(options, Schedule()) as pool:
        yield pool


@cache
def listed(pool, task, *targets):
    tests, _ = pool.list_tests(targets, task)
    return tests


def candidates_for(pool, fault):
    """The tests of a fault's kernel, with those first that are likely to catch it."""
    cases = listed(pool, "run", *case_files([str(fault.cases)]))
    tests = [test for test in cases if test.backend == fault.backend]
    random.Random(0).shuffle(tests)  # a sweep's neighbours tend to pass together
    tests.sort(key=lambda test: "conv3d" in test.file)
    if fault.cause in ("refused", "not-refused", "wrong-refusal"):
        guards = [test for test in listed(pool, "guard", fault.op) if test.backend == fault.backend]
        tests = guards + sorted(tests, key=lambda test: "refusals" not in test.file)
    likely = LIKELY_CASES.get(fault.backend, "")
    return sorted(tests, key=lambda test: likely not in test.case)


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.backend)
def test_a_fault_is_caught(pool, fault):
    seen = []
    for test in candidates_for(pool, fault):
        result = pool.run_one(test)
        if result.cause == fault.cause and fault.words in result.message:
            return
        if result.status == "failed":
            seen.append(result.message)
    pytest.fail(f"not caught as {fault.cause} with {fault.words!r}; other failures: {seen[:3]}")


def assert_sound_kernels_pass(cli, plugins, *flags):
    cases = sorted({fault.cases for fault in FAULTS if fault.plugin in plugins})
    loading = [f"--plugin={plugin}" for plugin in plugins]
    run = cli("run", *cases, *loading, "--gtest_filter=*/sound_*", "--no-check=gradient", *flags)
    assert (run.code, run.failures) == (0, {}), run.failures
    backends = {name.rpartition("/")[2] for name in run.passed}
    assert backends >= {f"sound_{plugin.stem}" for plugin in plugins}


def test_the_sound_kernels_pass(cli):
    assert_sound_kernels_pass(cli, [plugin for plugin in PLUGINS if plugin not in SAMPLED])


@pytest.mark.parametrize("plugin", SAMPLED, ids=lambda plugin: plugin.stem)
def test_the_sound_kernels_of_large_sweeps_pass_a_sample(cli, plugin):
    assert_sound_kernels_pass(cli, [plugin], "--gtest_total_shards=7", "--gtest_shard_index=0")


@pytest.mark.parametrize("backend", ["mi_tile_tail_dropped", "mi_no_batch_guard"])
def test_fuzzing_finds_and_shrinks_a_fault(cli, tmp_path, backend):
    (fault,) = (fault for fault in FAULTS if fault.backend == backend)
    flags = ["--plugin", fault.plugin, "--backend", backend]
    assert cli("fuzz", fault.op, *flags, "--count=400", "--seed=1", "--max-failures=1").code == 1
    (test,) = cli("run", tmp_path / "shrunk", *flags).tests.values()
    assert test["cause"] == fault.cause


def test_a_shrunk_case_fails_on_its_first_call_as_it_is_written(cli, write):
    case = 'op_name: "mutual_information_forward" input { id: "opt_boundary" }'
    flags = ["--plugin", ZOO / "mutual_information.py", "--backend=mi_end_exclusive"]
    run = cli("shrink", write("a.prototxt", case), *flags, "-o", "small.prototxt")
    assert int(run.out.partition(" elements became ")[2].split()[0]) < 30, run.out
    (message,) = cli("run", "small.prototxt", *flags).failures.values()
    assert "never written" in message and "on the rerun" not in message


@pytest.mark.skipif(
    not os.environ.get("OPCASE_TEST_HUGE"), reason="needs 20 GB: OPCASE_TEST_HUGE=1"
)
def test_a_32_bit_offset_is_caught_past_two_billion_elements(cli):
    run = cli(
        "run", ZOO / "huge" / "abs.prototxt", "--library", ZOO / "huge" / "offset.c", timeout=1800
    )
    assert run.passed == ["abs.abs/wide_offset"]
    assert "first at [2048, " in run.failures["abs.abs/narrow_offset"]
