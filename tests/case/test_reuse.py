"""Case files that reuse another op's, and guards that are generated from a case."""

import numpy as np
import pytest

import opcase
import toy  # noqa: F401
from opcase.options import Options
from opcase.records import Result
from opcase.session.collect import Collector
from opcase.session.session import Session

SIZES = 'op_name: "affine"\nsweep { name: "rows" ints: [1, 2] }\n'


@opcase.op(
    inputs={"x": "F[rows, cols]", "dy": "F[rows, cols]"},
    outputs={"dx": "F[rows, cols]"},
    dtypes={"F": ["float32", "float16"]},
    where=["scale > 0"],
)
def affine_gradient(x, dy, *, scale: float = 2.0, alpha: float = 0.0):
    return scale * dy


@pytest.fixture
def reusing(load, write):
    write("forward/sizes.prototxt", SIZES)
    return lambda lines: load(f'op_name: "affine_gradient"\n{lines}', "backward/all.prototxt")


def test_reused_cases_keep_their_names_and_data(reusing, write, tmp_path):
    write("forward/x.bin", np.array([3, 4], "<f4").tobytes())
    write(
        "forward/data.prototxt",
        """op_name: "affine"
        variant { name: "file" input { id: "x" shape { dims: [1, 2] } path: "x.bin" } }
        variant { name: "half" input { id: "x" dtype: DTYPE_HALF } }""",
    )
    cases = reusing('reuse: "../forward"')
    names = ["data_file", "data_half", "sizes_rows_1", "sizes_rows_2"]
    assert [case.name for case in cases] == [f"affine_gradient.{name}" for name in names]
    assert cases[0].inputs()["x"].tolist() == [[3, 4]]
    assert cases[1].spec["dx"].dtype == "float16"
    assert all(case.run("reference") for case in cases)

    # What --resume watches, and a cluster is sent.
    files = Session(Options()).cases.files(str(tmp_path / "backward/all.prototxt"))
    assert {file.rpartition("/")[2] for file in files} == {
        *("all.prototxt", "data.prototxt", "sizes.prototxt", "x.bin")
    }


def test_a_result_is_not_kept_if_a_reused_case_changed_after_the_listing(reusing, write, tmp_path):
    reusing('reuse: "../forward"')
    session = Session(Options(backends=("reference",), journaled=True))
    first, _ = Collector(session).tests([str(tmp_path / "backward/all.prototxt")])
    write("forward/sizes.prototxt", SIZES.replace("[1, 2]", "[10, 20]"))
    result = Result.of(first)
    fingerprint = session.fingerprints.of(first)
    session.fingerprints.sign(first, result, fingerprint)
    assert fingerprint and not result.fingerprint


def test_reused_cases_lie_over_the_rest_of_the_file(reusing):
    cases = reusing("""reuse: "../forward/sizes.prototxt" where: "rows > 1"
        sweep { name: "scale" floats: [3, 4] } variant { name: "own" }""")
    names = [case.name.partition(".")[2] for case in cases]
    assert names == [
        *("all_own_scale_3", "all_own_scale_4", "sizes_scale_3_rows_2", "sizes_scale_4_rows_2")
    ]


def test_another_ops_message_sets_parameters_by_name(reusing, write):
    write("forward/loss.prototxt", 'op_name: "a" focal_loss_sigmoid_forward_param { alpha: 0.5 }')
    assert reusing('reuse: "../forward/loss.prototxt"')[0].params["alpha"] == 0.5


@pytest.mark.parametrize(
    ("reused", "words"),
    [
        (None, "all.prototxt:3: cannot reuse ../forward/a.prototxt: cannot read the file"),
        ("", "all.prototxt:3: cannot reuse ../forward/a.prototxt:1: it has no op_name"),
        ('op_name: "affine"\ninptu {}', "a.prototxt:2: Node has no field inptu"),
        ('op_name: "affine"\nreuse: "a.prototxt"', "a.prototxt:2: it reuses cases itself"),
        (
            'op_name: "affine"\noutput { id: "y" shape { dims: 1 } dtype: DTYPE_FLOAT value_f: 1 }',
            "all.prototxt:3: in ../forward/a.prototxt:2: the op has no output 'y'",
        ),
        (
            'op_name: "affine"\nsize { name: "k" ints: 1 }',
            "all.prototxt:3: in ../forward/a.prototxt:2: affine_gradient has no size k",
        ),
        ('op_name: "a" focal_loss_sigmoid_forward_param { gamma: 1 }', "has no param gamma"),
    ],
)
def test_a_reused_case_that_does_not_fit_fails_at_its_line(reusing, write, reused, words):
    if reused is not None:
        write("forward/a.prototxt", reused)
    (case,) = reusing('size { name: "cols" ints: 2 }\nreuse: "../forward/a.prototxt"')
    verdict = case.run("reference")
    assert verdict.cause == "case" and words in verdict.message


def test_convert_keeps_what_a_case_reuses(cli, reusing, tmp_path):
    names = [case.name for case in reusing('reuse: "../forward"')]
    assert cli("convert", "backward/all.prototxt", "far/away/all.pb").code == 0
    assert [case.name for case in opcase.load(tmp_path / "far")] == names


def statuses(cases, backend, function, **declaration):
    opcase.kernel("affine_gradient", backend, **declaration)(function)
    found = {"passed": set(), "failed": set(), "skipped": set()}
    for case in cases:
        found[case.run(backend).status].add(case.name.removeprefix("affine_gradient.case_"))
    return found


def test_guards_catch_each_missing_check(load):
    def lax(x, dy):
        if x.dtype != dy.dtype:
            raise opcase.NotSupported("dtypes")
        if x.ndim != 2 or dy.ndim != 2 or len(dy) > len(x) or dy.shape[1] != x.shape[1]:
            raise opcase.BadParam("shapes")
        return 2 * dy

    found = statuses(load('op_name: "affine_gradient" guards: true'), "lax", lax)
    assert found["failed"] == {
        *("F_dtype", "x_dim0", "dy_dim0_short", "dy_would_broadcast"),
    }
    assert {"x_rank_up", "dy_dim1", "dy_mixed_dtype"} <= found["passed"]
    assert {"dx_dim0", "scale_zero"} <= found["skipped"]


def test_a_right_kernel_passes_guards_outside_its_declaration(load):
    def only_half(x, dy, *, scale, spec):
        if x.dtype != np.float16:
            raise opcase.NotSupported("x")
        opcase.validate("affine_gradient", spec, scale=scale)
        return scale * dy

    cases = load('op_name: "affine_gradient" guards: true conformance: true')
    found = statuses(cases, "only_half", only_half, dtypes=["float16"], guards=True)
    assert len(found["passed"]) == len(cases) > 20


def test_guards_start_from_each_point_and_keep_its_values(load):
    text = """op_name: "ragged_sum" sweep { name: "cols" ints: [2, 3] }
        variant { name: "valid" } variant { name: "guard" guards: true }"""
    cases = {case.name.removeprefix("ragged_sum.case_"): case for case in load(text)}
    for point in ("cols_2", "cols_3"):
        valid, guard = cases[f"valid_{point}"], cases[f"guard_{point}_x_rank_up"]
        assert guard.expects_refusal
        assert np.array_equal(guard.inputs()["lengths"], valid.inputs()["lengths"])


def test_guards_need_a_valid_call(load):
    (case,) = load('op_name: "tunable" param { name: "count" ints: -1 }\nguards: true')
    assert ":2: guards start from a valid call, but" in case.run("reference").message
