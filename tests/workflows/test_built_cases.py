"""Cases that are built in Python."""

import numpy as np
import pytest

import opcase
from opcase import TensorSpec, make_case


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def test_a_function_is_run_as_a_kernel():
    case = make_case("softmax", dims=(4, 33), F="float32")
    assert case.spec["x"].shape == (4, 33)
    assert case.run(softmax)
    assert case.run(lambda x: softmax(x[::-1])).cause == "values"
    assert case.run(softmax, dtypes=["float16"]).status == "skipped"


def test_an_input_is_given_by_its_values_or_its_spec(tmp_path):
    x = np.arange(12, dtype=np.float32).reshape(3, 4).T
    case = make_case("softmax", x=x)
    case.save(tmp_path / "saved.prototxt")
    for each in (case, *opcase.load(tmp_path / "saved.prototxt")):
        assert (each.inputs()["x"].tolist(), each.inputs()["x"].strides) == (x.tolist(), x.strides)
    assert make_case("softmax", x=TensorSpec((2, 5), "float16")).inputs()["x"].dtype == np.float16


def test_the_seed_chooses_the_data():
    first, again, other = (make_case("softmax", seed=s).inputs()["x"] for s in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("stated", "words"),
    [({"dimz": (3,)}, "dims"), ({"F": "flaot32"}, "float32"), ({"x": [1, 2]}, "takes an array")],
)
def test_a_mistake_is_named(stated, words):
    with pytest.raises(opcase.CaseError, match=words):
        make_case("softmax", **stated)
