"""Bundled ops and kernels on values at the edge of a range."""

import numpy as np
import pytest

import opcase


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_a_large_gradient_crosses_edges_whose_weights_underflow_together(backend):
    px, py, p = (np.zeros(shape, np.float32) for shape in [(1, 0, 9), (1, 1, 8), (1, 1, 9)])
    py[0, 0, 5:7] = -60
    ans_grad = np.array([1e30], np.float32)
    case = opcase.make_case("mutual_information_backward", px=px, py=py, p=p, ans_grad=ans_grad)
    verdict = case.run(backend)
    assert verdict.status != "failed", verdict.message


def test_an_index_is_refused_with_the_range_of_its_own_column():
    indices = opcase.make_case("get_indice_pairs").inputs()["indices"]
    indices[0, 0] = 2
    with pytest.raises(opcase.CaseError, match=r"indices holds 2, outside 0\.\.1"):
        opcase.make_case("get_indice_pairs", indices=indices).expected()
