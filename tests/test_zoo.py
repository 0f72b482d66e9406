"""Every planted bug is caught for the right reason, and the same code without it passes."""

import os
import random

import pytest

from faults import FAULTS, ZOO
from opcase.options import Options
from opcase.schedule.executor import Schedule
from opcase.schedule.pool import Pool
from opcase.workflows.discovery import case_files

pytestmark = pytest.mark.slow

PLUGINS = sorted({fault.plugin for fault in FAULTS})


def test_the_zoo_is_large_and_its_names_are_distinct():
    assert len({fault.backend for fault in FAULTS}) == len(FAULTS) >= 40


@pytest.fixture(scope="module")
def pool_for():
    """A pool, rather than the command, so that a run can stop at the right failure."""
    pools = {}

    def of(plugin):
        if plugin not in pools:
            while pools:
                pools.popitem()[1].close()
            backends = tuple(fault.backend for fault in FAULTS if fault.plugin == plugin)
            unchecked = frozenset(["gradient", "weak"])
            options = Options(plugins=(str(plugin),), backends=backends, unchecked=unchecked)
            pools[plugin] = Pool(options, Schedule())
        return pools[plugin]

    yield of
    for pool in pools.values():
        pool.close()


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.backend)
def test_a_fault_is_caught(pool_for, fault):
    pool, seen = pool_for(fault.plugin), []

    def tests(target, task):
        tests, _ = pool.list_tests(target, task)
        return [test for test in tests if test.backend == fault.backend]

    cases = tests(case_files([str(fault.cases)]), "run")
    random.Random(0).shuffle(cases)  # a sweep's neighbours tend to pass together
    cases.sort(key=lambda test: "conv3d" in test.file)
    if "refus" in fault.cause + fault.words or fault.words == "untouched":
        cases.sort(key=lambda test: "refusals" not in test.file)
    for test in [*(tests([fault.op], "guard") if "refus" in fault.cause else []), *cases]:
        result = pool.run_one(test)
        if result.cause == fault.cause and fault.words in result.message:
            return
        seen += [result.message] * (result.status == "failed")
    pytest.fail(f"not caught as {fault.cause} with {fault.words!r}; other failures: {seen[:3]}")


@pytest.mark.parametrize("plugin", PLUGINS, ids=lambda plugin: plugin.stem)
def test_the_sound_kernels_pass(cli, plugin):
    listed = cli("ops", "--plugin", plugin).out
    words = listed.replace(",", " ").replace("[", " ").replace("]", " ").split()
    backends = [
        f"--backend={name}" for name in sorted({w for w in words if w.startswith("sound_")})
    ]
    cases = sorted({fault.cases for fault in FAULTS if fault.plugin == plugin})
    assert backends
    sample = ["--gtest_total_shards=7", "--gtest_shard_index=0"]
    is_large = plugin.stem in ("mutual_information", "convolution", "compiled")
    run = cli(
        "run", *cases, "--plugin", plugin, *backends, "--no-check=gradient", *sample * is_large
    )
    assert (run.code, run.failures) == (0, {})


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
