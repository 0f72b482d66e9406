"""Outputs that have no one shape, order or value, and lists of tensors."""

import numpy as np
import pytest

import opcase
from opcase import Tensor, make_case


@opcase.op(inputs={"x": "float32[n]"}, outputs={"at": "int64[?]"}, defaults={"n": 40})
def positives(x):
    return np.flatnonzero(x > 0)


@opcase.op(
    inputs={"x": "float32[n]"},
    outputs={"at": Tensor("int64[?]", unordered=0), "kept": Tensor("float32[?]", unordered=0)},
    defaults={"n": 40},
)
def compact(x):
    return positives(x), x[x > 0]


@opcase.op(
    inputs={"x": "float32[n]"},
    outputs={
        "kept": Tensor("float32[n]", unspecified=lambda x, n: np.arange(n) >= (x > 0).sum()),
        "count": "int64[]",
    },
    defaults={"n": 40},
)
def packed(x):
    return np.resize(x[x > 0], x.shape), (x > 0).sum()


@opcase.op(
    inputs={"x": "float32[rows, n]"},
    outputs={"total": Tensor("float32[n]", zeroed=True)},
)
def column_sum(x):
    return x.sum(0)


@opcase.op(
    inputs={"xs": "float32[rows, n] for n in widths"},
    outputs={"ys": "float32[n] for n in widths"},
    defaults={"widths": (3, 1, 5)},
)
def column_sums(xs):
    return [x.sum(0) for x in xs]


@opcase.op(
    inputs={
        "scores": Tensor("float32[n, 8]", data=lambda rng, shape: rng.integers(0, 3, shape)),
        "gains": "float32[8]",
    },
    outputs={
        "experts": Tensor(
            "int64[n, 2]", accept=lambda scores, out: opcase.is_top_k(scores, out["experts"])
        ),
        "mixed": "float32[n]",
    },
    defaults={"n": 30},
)
def route(scores, gains, *, experts=None):
    if experts is None:
        experts = np.argsort(-scores, kind="stable")[:, :2]
    return experts, gains[experts].sum(-1)


def last_of_equals(scores):
    return np.argsort(scores, kind="stable")[:, :-3:-1].copy()


def fills(count_of):
    def kernel(x, *, out):
        count = count_of(x)
        out[0][:count], out[1][...] = x[x > 0][:count], (x > 0).sum()

    return kernel


def adds(x, *, out):
    for row in x:
        out[0][...] += row


def backwards(x):
    return np.flatnonzero(x > 0)[::-1].copy()


@pytest.mark.parametrize(
    ("op", "kernel", "cause"),
    [
        ("positives", lambda x: np.nonzero(x > 0)[0], ""),
        ("positives", lambda x: np.nonzero(x > 0)[0][:-1], "shape"),
        ("positives", backwards, "values"),
        ("compact", lambda x: (backwards(x), x[backwards(x)]), ""),
        ("compact", lambda x: (backwards(x), x[x > 0]), "values"),
        ("packed", fills(lambda x: (x > 0).sum()), ""),
        ("packed", fills(lambda x: (x > 0).sum() - 1), "values"),
        ("column_sum", adds, ""),
        ("column_sum", lambda x, *, out: adds(x[1:], out=out), "values"),
        ("column_sums", lambda xs: [np.einsum("rn->n", x) for x in xs], ""),
        ("column_sums", lambda xs: [x.sum(0) for x in xs[:-1]], "shape"),
        ("column_sums", lambda xs: [x[1:].sum(0) for x in xs], "values"),
        ("route", lambda s, gains: (last_of_equals(s), gains[last_of_equals(s)].sum(-1)), ""),
        ("route", lambda s, gains: (last_of_equals(s), route(s, gains)[1]), "values"),
        ("route", lambda s, gains: route(-s, gains), "values"),
    ],
)
def test_every_right_answer_passes_and_no_other(op, kernel, cause):
    verdict = make_case(op).run(kernel)
    assert (verdict.status, verdict.cause) == ("failed" if cause else "passed", cause), verdict


def test_a_size_that_depends_on_the_data_may_be_zero():
    case = make_case("positives", x=-np.ones(5, np.float32))
    assert case.run(lambda x: np.zeros(0, np.int64))
    assert case.run(lambda x: np.zeros(1, np.int64)).cause == "shape"


@pytest.mark.parametrize(
    ("indices", "right"),
    [([1, 2], [1, 1]), ([2, 1], [1, 1]), ([1, 1], [0, 0]), ([1, 3], [1, 0]), ([1, 9], [1, 0])],
)
def test_the_rule_for_a_top_k(indices, right):
    assert opcase.is_top_k(np.array([0.0, 5, 5, 4]), np.array(indices)).tolist() == right


POSITIVES_IN_C = """
    #include <opcase.h>

    static OpcaseStatus run(OpcaseCall *call) {
      float *x = (float *)call->inputs[0]->data;
      int64_t n = call->inputs[0]->shape[0], count = 0;
      for (int64_t i = 0; i < n; i++) count += x[i] > 0;
      count -= SHORT;
      int64_t *at = (int64_t *)call->allocate(0, &count);
      for (int64_t i = 0; i < n; i++) {
        if (x[i] > 0) *at++ = i;
        x[i] = 0;
      }
      return OPCASE_OK;
    }

    OPCASE_LIBRARY({"positives", "NAME", run, NULL, FLAGS})
"""


@pytest.mark.slow
def test_a_c_kernel_allocates_its_output_and_declares_what_it_overwrites(cli, write, tmp_path):
    write("cases/a.prototxt", 'op_name: "positives"')
    flags = [f"--plugin={__file__}"]
    for name, short, declared in (("right", 0, 1), ("short", 1, 1), ("silent", 0, 0)):
        source = POSITIVES_IN_C.replace("SHORT", str(short)).replace("NAME", name)
        source = source.replace("FLAGS", "OPCASE_CLOBBERS(0)" if declared else "0")
        flags.append(f"--library={write(f'{name}.c', source)}")
    run = cli("run", *flags, env={"OPCASE_CACHE_DIR": str(tmp_path / "cache")})
    assert run.passed == ["positives.a/right"], run.out
    assert "the output at was overrun by 8 bytes" in run.failures["positives.a/short"]
    assert "OPCASE_CLOBBERS(i)" in run.failures["positives.a/silent"]
