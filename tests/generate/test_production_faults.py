"""Each kind of bug that needs a particular call is caught, and its sound twin passes."""

import pytest

from faults import ZOO, expected_in

PLUGINS = ZOO / "production"


def by_backend(run):
    failures = {}
    for name, message in run.failures.items():
        failures.setdefault(name.rpartition("/")[2], []).append(message)
    return failures


def assert_twins_are_told_apart(run, words_by_fault):
    failures = by_backend(run)
    assert sorted(failures) == sorted(words_by_fault), run.out
    for fault, words in words_by_fault.items():
        assert any(words in message for message in failures[fault]), failures[fault]
        assert any(name.endswith(f"/sound_{fault}") for name in run.passed)


@pytest.mark.slow
def test_one_small_case_finds_faults_of_placement_history_and_range(cli, write):
    expected = expected_in(PLUGINS / "defaults.py")
    for fault, (case, _) in expected.items():
        write(f"cases/{fault}.prototxt", case)
    chosen = ":".join(f"*.{fault}/*{fault}" for fault in expected)
    run = cli("run", "--plugin", PLUGINS / "defaults.py", f"--gtest_filter={chosen}")
    assert_twins_are_told_apart(run, {fault: each[1] for fault, each in expected.items()})


@pytest.mark.slow
def test_thorough_finds_what_a_small_case_does_not(cli, write):
    expected = expected_in(PLUGINS / "thorough.py")
    for op, _, _ in expected.values():
        write(f"cases/{op}/small.prototxt", f'op_name: "{op}"')
    command = ["run", "--plugin", PLUGINS / "thorough.py", "--no-check=history"]
    command += [f"--backend={twin}{fault}" for fault in expected for twin in ("", "sound_")]
    assert cli(*command).code == 0
    chosen = ":".join(f"{op}.{tests}/*{fault}" for fault, (op, tests, _) in expected.items())
    run = cli(*command, "--thorough", f"--gtest_filter={chosen}")
    assert_twins_are_told_apart(run, {fault: each[2] for fault, each in expected.items()})


@pytest.mark.extras
def test_what_a_torch_kernel_allocates_is_guarded_and_every_autotuned_config_runs(cli, write):
    write("cases/small.prototxt", 'op_name: "sqrt"')
    flags = ["--thorough", "--gtest_filter=*.small/*", "--no-check=history"]
    run = cli("run", "--plugin", PLUGINS / "allocating.py", *flags, env={"TRITON_INTERPRET": "1"})
    failures = {backend: message for backend, (message,) in by_backend(run).items()}
    for backend, words in {
        "overruns_its_output": "y, which the kernel made with zeros_like, was overrun by 8 bytes",
        "overruns_its_scratch": "a tensor of shape [3], which the kernel made with new_empty",
        "skips_a_row": "pattern: never written",
        "counts_on_zeros": "all NaN, from poison",
        "loses_in_one_config": "the autotuner of root held to BLOCK: 32",
        "loads_past_the_end": "end at a protected page",
    }.items():
        assert words in failures.pop(backend)
    assert failures == {} and len(run.passed) == 3
    assert run.tests["sqrt.small/sound_unguarded"]["unguarded"] == "y"
    assert "unguarded" not in run.tests["sqrt.small/sound_triton"]
    assert "an output that the kernel allocated could not be guarded" in run.out
