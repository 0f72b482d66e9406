"""A shrunk case is a regression test: it is valid, it is not weak, and a right kernel passes it."""

import pytest

PLUGIN = """
    import numpy as np
    import opcase

    VECTOR = {"inputs": {"x": "float32[n]"}, "outputs": {"a": "float32[n]", "b": "float32[n]"}}
    opcase.op(name="pair", **VECTOR)(lambda x: (2 * x, np.exp(x)))
    opcase.kernel("pair", "right")(lambda x: (2 * x, np.exp(x) * np.float32(1 + 1e-6)))
    opcase.kernel("pair", "wrong")(lambda x: (2 * x, np.exp(x) * (np.arange(len(x)) < 32)))

    @opcase.op(
        inputs={"x": "float32[n]", "order": "int32[n]"},
        outputs={"y": "float32[n]"},
        data={"order": lambda rng, n: rng.permutation(n)},
    )
    def scatter(x, order):
        return x[np.argsort(order)]

    opcase.kernel("scatter", "right")(lambda x, order, out: out[0].put(order, x))
    opcase.kernel("scatter", "wrong")(lambda x, order, out: out[0].put(order + (len(x) > 32), x))

    @opcase.op(
        inputs={"x": "float32[n]", "length": "int32[1]"},
        outputs={"y": "float32[]"},
        data={"length": lambda rng, n: rng.integers(0, n + 1, 1)},
    )
    def prefix_sum(x, length):
        return x[: length[0]].sum()

    opcase.kernel("prefix_sum", "right")(lambda x, length: np.sum(x[: length[0]]))
    opcase.kernel("prefix_sum", "wrong")(lambda x, length: np.sum(x[: length[0] % 256]))
"""


@pytest.mark.parametrize(
    ("case", "lesson"),
    [
        (
            """op_name: "pair" size { name: "n" ints: 100 } evaluation_criterion: DIFF1
            output { id: "a" thresholds { evaluation_threshold: 0 } }
            output { id: "b" thresholds { evaluation_threshold: 0.003 } }""",
            "\n  passes at n=32, fails at n=33",
        ),
        (
            f"""op_name: "scatter"
            input {{ id: "order" shape {{ dims: 40 }} value_i: {list(range(40))[::-1]} }}""",
            "\n  passes at n=32, fails at n=33",
        ),
        (
            """op_name: "prefix_sum" size { name: "n" ints: 900 }
            input { id: "length" value_i: 700 }""",
            "with this data, passes at n=255, fails at n=256",
        ),
    ],
    ids=["thresholds", "permutation", "length"],
)
def test_a_right_kernel_passes_what_a_wrong_one_was_shrunk_to(cli, write, case, lesson):
    plugin = f"--plugin={write('ops.py', PLUGIN)}"
    run = cli("shrink", write("a.prototxt", case), plugin, "--backend=wrong", "--seconds=120")
    assert lesson in run.out
    assert cli("run", "shrunk", plugin, "--backend=wrong").code == 1
    assert cli("run", "shrunk", plugin, "--backend=right", "--fail-on-weak").code == 0


def test_a_test_is_found_by_mluop_gtests_name(cli, write, toy_plugin):
    criteria = "evaluation_criterion: DIFF1 evaluation_threshold: 0"
    write(
        "cases/a.prototxt", f'op_name: "stunt" param {{ name: "act" strings: "wrong" }} {criteria}'
    )
    run = cli("shrink", "stunt/TestSuite.mluOp/0", toy_plugin)
    assert run.code == 0 and "10 elements became 2" in run.out and "--compat=mluop" in run.out
