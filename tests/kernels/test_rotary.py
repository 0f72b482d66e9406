import numpy as np
import pytest
import torch

import opcase
from opcase_kernels.rotary.op import rotary_embedding
from seeded import normal

ANGLES = np.outer(np.arange(20), 100.0 ** -np.linspace(0, 1, 3))
COS, SIN = np.cos(ANGLES), np.sin(ANGLES)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("features", [6, 10])
def test_matches_torchs_onnx_operator(interleaved, features):
    x, positions = normal(2, 3, 4, features), np.array([[0, 1, 2, 3], [19, 7, 7, 0]])
    expected = torch.onnx.ops.rotary_embedding(
        *map(torch.tensor, (x, COS, SIN, positions)),
        interleaved=interleaved,
        rotary_embedding_dim=6,
    )
    got = rotary_embedding(x, COS, SIN, positions, interleaved=interleaved)
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-14)


def test_scores_depend_on_the_distance_between_tokens_alone():
    q, k = (rotary_embedding(np.tile(x, (1, 1, 20, 1)), COS, SIN, None) for x in normal(2, 6))
    scores = q[0, 0] @ k[0, 0].T
    np.testing.assert_allclose(scores[1:, 1:], scores[:-1, :-1], rtol=0, atol=1e-13)
    assert np.ptp(scores[0]) > 0.1


def test_a_negative_position_does_not_wrap_around():
    with pytest.raises(opcase.BadParam, match=r"positions must be in \[0, 20\)"):
        rotary_embedding(normal(1, 1, 1, 6), COS, SIN, np.array([[-1]]))
