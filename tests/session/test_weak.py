import pytest

LONG = 'op_name: "accumulate" size { name: "n" ints: 64 }\n'
WEAK = {
    "non-finite": LONG + 'input { id: "x" random_data { sprinkle { value: inf share: 0.5 } } }',
    "constant": 'op_name: "affine" param { name: "scale" floats: 0 }',
    "identical": LONG
    + 'input { id: "total" random_data { seed: 1 } } input { id: "x" random_data { seed: 1 } }',
    "nothing": LONG + 'output { id: "total" threshold_use: 0 }',
}


@pytest.fixture
def reference(toy_plugin):
    return toy_plugin, "--backend=reference"


def test_weak_cases_warn_and_can_fail(cli, write, reference):
    for word, text in WEAK.items():
        write(f"cases/{word}.prototxt", text)
    run = cli("run", *reference)
    assert (run.code, len(run.tests)) == (0, len(WEAK)) and "weak case" in run.out
    for test in run.tests.values():
        assert test["file"].removesuffix(".prototxt").removeprefix("cases/") in test["warnings"]
    assert len(cli("run", *reference, "--fail-on-weak").failed) == len(WEAK)
    assert cli("run", "cases/nothing.prototxt", *reference).code == 5
    assert "weak case" not in cli("run", *reference, "--no-check=weak").out
    assert len(cli("audit", *reference).failed) == len(WEAK)


def test_edges_are_not_weak_and_a_sweep_is_judged_whole(cli, write, reference):
    write("cases/edges.prototxt", 'op_name: "affine" sweep { name: "rows" ints: [0, 1] }')
    write("cases/whole.prototxt", 'op_name: "affine" sweep { name: "scale" floats: [0, 1] }')
    write("cases/coarse.prototxt", 'op_name: "affine" input { id: "x" dtype: DTYPE_BFLOAT16 }')
    assert len(cli("run", *reference, "--fail-on-weak").passed) == 5
    assert len(cli("audit", *reference).passed) == 3


def test_audit_says_what_would_pass_and_what_to_change(cli, write, reference):
    write(
        "cases/loose.prototxt",
        'op_name: "affine" evaluation_criterion: DIFF1 evaluation_threshold: 0.003',
    )
    write(
        "cases/tiny.prototxt",
        'op_name: "affine" param { name: "scale" floats: 1e-4 } setting { atol: 0.01 }',
    )
    write("cases/extra.prototxt", 'op_name: "affine" setting { extra_atol: 100 }')
    write(
        "cases/stale.prototxt",
        """op_name: "affine" input { id: "x" shape { dims: [1, 2] } value_f: [1, 2] }
        output { id: "y" value_f: [2, 5] }""",
    )
    failures = cli("audit", *reference).failures
    assert (
        "y would pass with lower precision; tighten or remove the thresholds"
        in failures["affine.loose"]
    )
    assert "zeros" not in failures["affine.loose"]
    for fault in (
        "zeros",
        "a constant",
        "a dropped tail",
        "swapped batch items",
        "one bad element",
    ):
        assert f"y would pass with {fault}; tighten the declared rtol" in failures["affine.tiny"]
    assert "tighten the declared extra_rtol or extra_atol" in failures["affine.extra"]
    assert "stored outputs disagree with the reference" in failures["affine.stale"]
