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


def test_a_saved_refusal_is_still_one(load, tmp_path):
    generated = load('op_name: "softmax" guards: true conformance: true')[0]
    (swept,) = load('op_name: "softmax" on_invalid: REFUSE input { dtype: DTYPE_INT8 }', "b.pbtxt")
    for case, without_guards in ((generated, "skipped"), (swept, "failed")):
        case.save(tmp_path / "saved.prototxt")
        (saved,) = opcase.load(tmp_path / "saved.prototxt")
        assert saved.expects_refusal and saved.run("numpy")
        assert saved.run(lambda x: x).status == without_guards


def test_packed_bytes_of_an_unknown_type_are_a_case_error():
    with pytest.raises(opcase.CaseError, match="may be uint4 or int4; state its dtype"):
        opcase.make_case("int4_matmul", w=np.zeros((16, 16), np.uint8))
