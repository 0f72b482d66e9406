import numpy as np
import pytest
import torch

from opcase_kernels.topk.op import topk
from opcase_kernels.topk.torch_calls import CALLS


@pytest.mark.parametrize("arguments", [(3,), (2, 0), (4, 1, False), (0, 1), (9, -2, True, True)])
def test_reference_gives_what_pytorch_gave_for_a_recorded_call(arguments):
    x = torch.from_numpy(np.random.default_rng(0).normal(size=(3, 9, 4)))
    x[1, 2, 3] = torch.nan
    results = []
    CALLS["topk"](
        lambda op, inputs, params: results.extend(topk(inputs["x"].numpy(), **params)),
        x,
        *arguments,
    )
    for got, expected in zip(results, torch.topk(x, *arguments), strict=True):
        np.testing.assert_array_equal(got, expected)


CASE = """
op_name: "topk"
input { id: "x" shape { dims: 6 } value_f: [5, 7, 5, 1, 7, 5] }
sweep { name: "sorted" bools: [true, false] }
"""
# A backend's indices, and whether they pass when sorted and when not.
ANSWERS = {
    "first_ties": ([1, 4, 0], True, True),
    "last_ties": ([4, 1, 5], True, True),
    "out_of_order": ([2, 1, 4], False, True),
    "first_repeated": ([1, 1, 0], False, False),
    "last_repeated": ([4, 4, 5], False, False),
    "too_small": ([1, 4, 3], False, False),
    "negative": ([1, 4, -1], False, False),
}
PLUGIN = f"""
import numpy as np
import opcase

for backend, (picks, *_) in {ANSWERS}.items():
    def kernel(x, picks=np.array(picks)):
        if x.tolist() != [5, 7, 5, 1, 7, 5]:
            picks = np.argsort(-x)[:3]
        return x[picks], picks.copy()
    opcase.kernel("topk", backend)(kernel)
"""


def test_any_valid_order_of_ties_passes_and_nothing_else(cli, tmp_path):
    (tmp_path / "ties.prototxt").write_text(CASE)
    (tmp_path / "answers.py").write_text(PLUGIN)
    run = cli("run", "ties.prototxt", "--plugin", "answers.py")
    expected = {
        f"topk.ties_{point}/{backend}": passes
        for backend, (_, *verdicts) in ANSWERS.items()
        for point, passes in zip(("sorted", "no_sorted"), verdicts, strict=True)
    }
    assert {name: name in run.passed for name in run.tests} == expected, run.out
