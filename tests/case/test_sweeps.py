import itertools
import re

import numpy as np
import pytest

import opcase

AFFINE = 'op_name: "affine"\n'


def names(cases):
    return [case.name.removeprefix(f"{case.op}.case_") for case in cases]


def test_product_has_readable_names_with_the_first_axis_slowest(load):
    cases = load(
        AFFINE
        + """sweep { name: "rows" ints: [1, 33] }
        sweep { name: "F" dtypes: DTYPE_HALF }
        sweep { name: "scale" floats: [-0.5] }
        sweep { name: "bias.present" bools: [true, false] }"""
    )
    assert names(cases) == [
        f"rows_{rows}_float16_scale_m0p5_{bias}" for rows in (1, 33) for bias in ("bias", "no_bias")
    ]
    assert cases[2].spec["x"] == opcase.TensorSpec((33, 5), "float16")
    assert (cases[2].params, cases[3].spec["bias"]) == ({"scale": -0.5}, None)


def test_zip_where_and_template(load):
    cases = load(
        AFFINE
        + """sweep { name: "rows" ints: [1, 2, 3] zip: "size" }
        sweep { name: "cols" ints: [4, 5, 6] zip: "size" labels: ["a", "b", "c"] }
        sweep { name: "seed" range { stop: 2 } }
        where: "rows != 2 and (seed == 0 or x.shape[1] > 4)"
        name_template: "{cols}-{rows * cols}s{seed}" """
    )
    assert names(cases) == ["a_4s0", "c_18s0", "c_18s1"]


def test_pairwise_covers_every_allowed_pair_with_few_points(load):
    axes = {"n": [1, 2, 3, 4], "count": [0, 1, 2, 3], "gain": [1, 2, 3], "seed": [1, 2, 3]}
    sweeps = "".join(f'sweep {{ name: "{name}" ints: {values} }}' for name, values in axes.items())
    text = (
        f'op_name: "tunable" {sweeps} '
        f'where: "count <= n" name_template: "{{n}}{{count}}{{gain}}{{seed}}"'
    )

    def pairs(points):
        return {pair for point in points for pair in itertools.combinations(enumerate(point), 2)}

    every, chosen = names(load(text)), names(load(text + " cover: PAIRWISE"))
    assert pairs(chosen) == pairs(every)
    assert len(chosen) < len(every) / 5


def test_a_sample_is_seeded_and_never_lists_the_product(load):
    huge = "".join(
        f'sweep {{ name: "{n}" range {{ start: 1 stop: 1000000000 }} }}' for n in ("rows", "cols")
    )
    text = f'{AFFINE}{huge} where: "rows % 2 == 0" sample: 20'
    first = names(load(text))
    assert len(set(first)) == 20
    assert all(int(name.split("_")[1]) % 2 == 0 for name in first)
    assert first == names(load(text)) != names(load(text + " sample_seed: 1"))


def test_a_points_data_does_not_depend_on_what_else_is_swept(load):
    (alone,) = load(AFFINE + 'size { name: "rows" ints: 3 }', "alone.prototxt")
    swept = load(
        AFFINE
        + """sweep { name: "rows" ints: [9, 3] } sweep { name: "scale" floats: [1, 4] }
        sweep { name: "bias.present" bools: true } sweep { name: "strides" strings: "padded" }"""
    )
    assert np.array_equal(swept[3].inputs()["x"], alone.inputs()["x"])
    assert not swept[3].inputs()["x"].flags.c_contiguous


def test_data_and_seed_axes(load):
    low, high, other = load(
        AFFINE
        + """sweep { name: "data" zip: "z" data { lower_bound: 0 upper_bound: 1 }
            data { lower_bound: 5 upper_bound: 6 } data { lower_bound: 5 upper_bound: 6 } }
        sweep { name: "seed" zip: "z" ints: [0, 0, 1] }"""
    )
    assert low.inputs()["x"].max() < 1 < 5 <= high.inputs()["x"].min()
    assert not np.array_equal(high.inputs()["x"], other.inputs()["x"])


def test_invalid_points_fail_or_are_dropped_or_become_refusals(cli, write, toy_plugin):
    text = 'op_name: "tunable" sweep { name: "count" ints: [-1, 1] }'
    for mode in ("FAIL", "DROP", "REFUSE"):
        write(f"cases/{mode}.prototxt", f"{text} on_invalid: {mode}")
    run = cli("run", toy_plugin, "--backend=reference")
    assert list(run.failures) == ["tunable.FAIL_count_m1/reference"]
    assert "needs count >= 0, but count=-1" in run.out
    assert "tunable.REFUSE_count_m1/reference" in run.passed
    assert len(run.passed) == 4 and "1 sweep point dropped" in run.out


def test_variants_lie_over_the_base(load):
    wide, half = load(
        AFFINE
        + """input { id: "x" shape { dims: [1, 2] } value_f: [1, 2] }
        variant { name: "wide" input { id: "x" shape { dims: [1, 3] } value_f: [3, 4, 5] } }
        variant { name: "half" input { id: "x" dtype: DTYPE_HALF }
            param { name: "scale" ints: 3 } }"""
    )
    assert names([wide, half]) == ["wide", "half"]
    assert wide.expected()["y"].tolist() == [[6, 8, 10]]
    assert (half.spec["y"].dtype, half.expected()["y"].tolist()) == ("float16", [[3, 6]])


def test_typed_parameters(load):
    (case,) = load("""op_name: "tunable"
        param { name: "gain" ints: 2 } param { name: "flip" bools: true }
        param { name: "mode" strings: "square" } param { name: "offsets" ints: [1, 2] }""")
    assert case.params == {
        "count": 1,
        "gain": 2.0,
        "flip": True,
        "mode": "square",
        "offsets": (1, 2),
    }


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('sweep { name: "cuont" ints: 1 }', "no symbol cuont to sweep; did you mean count"),
        ('sweep { name: "n" floats: 1.5 }', "takes integers"),
        ('sweep { name: "n" }', "needs values"),
        ('sweep { name: "n" ints: 1 } sweep { name: "n" ints: 2 }', "swept twice"),
        (
            'sweep { name: "n" ints: 1 zip: "a" } sweep { name: "seed" ints: [1, 2] zip: "a" }',
            "2 values.*1",
        ),
        ('sweep { name: "n" range { stop: 2000000 } }', "2000000 points, over the limit"),
        ('sweep { name: "n" range { stop: 2 step: 0 } }', "must not be zero"),
        ('sweep { name: "n" ints: 1 } where: "n > 1"', "no points"),
        ('sweep { name: "count" ints: -1 } on_invalid: DROP', "no points"),
        ('where: "m > 1"', "unknown symbol m"),
        ('where: "__import__(1)"', "unknown function"),
        ('where: "n // 0"', "cannot evaluate"),
        (f'where: "{"n + " * 600}1"', "over the limit"),
        ('name_template: "{m}"', "unknown symbol m"),
        ('param { name: "gian" floats: 1 }', "did you mean gain"),
        ('param { name: "count" floats: 1.5 }', "count is of type int"),
        ('param { name: "mode" strings: "sqare" }', "did you mean square"),
        ('input { id: "z" }', "no input 'z'"),
        ('setting { precision: "fp32" }', "unknown precision"),
        ("setting { rtol: -1 }", "0 or more"),
        ('size { name: "n" ints: -1 }', "cannot be negative"),
        ('input { id: "x" shape { dims: [0, 9223372036854775807] } }', "over the limit"),
        ("expect_error { }", "needs a status"),
        ("format_version: 2", "format_version 2"),
        ("variant { " * 40 + "}" * 40, "nesting passes the limit"),
    ],
)
def test_a_bad_case_is_one_failure_with_its_line(load, line, words):
    (case,) = load(f'op_name: "tunable"\n# a comment\n{line}\n')
    verdict = case.run("reference")
    assert verdict.cause == "case"
    assert re.search(f"case.prototxt:3: .*{words}", verdict.message), verdict.message


def test_settings_apply_by_backend_and_point(cli, write, toy_plugin):
    write(
        "cases/a.prototxt",
        """op_name: "stunt"
        sweep { name: "act" strings: ["wrong", "raise", "fine", "finer"] }
        setting { backend: "t*" where: "act in ('wrong', 'fine')" xfail: "known" }
        setting { where: "act == 'raise'" skip: "not today" }
        setting { where: "act == 'finer'" tags: "quick" }""",
    )
    run = cli("run", toy_plugin, "--backend=toy", "--backend=reference")
    assert list(run.failures) == ["stunt.a_fine/toy"]
    assert "passed, but is expected to fail: known" in run.out
    assert run.skipped == ["stunt.a_raise/reference", "stunt.a_raise/toy"]
    assert list(cli("run", toy_plugin, "--tag=quick").tests) == ["stunt.a_finer/toy"]
    assert len(cli("run", toy_plugin, "--tag=!quick").tests) == 3


def test_settings_from_the_configuration(cli, write, toy_plugin):
    write("cases/a.prototxt", 'op_name: "stunt" sweep { name: "act" strings: ["wrong", "raise"] }')
    write(
        "pyproject.toml",
        """
        [[tool.opcase.setting]]
        match = "stunt.*_wrong"
        atol = 1.5
        [[tool.opcase.setting]]
        backend = "toy"
        where = "act == 'raise'"
        skip = "elsewhere"
        """,
    )
    run = cli("run", toy_plugin)
    assert (run.passed, run.skipped) == (["stunt.a_wrong/toy"], ["stunt.a_raise/toy"])
