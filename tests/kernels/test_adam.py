import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import opcase
from opcase_kernels.adam.op import adam_w
from opcase_kernels.adam.torch_calls import CALLS
from translated_calls import Translated

SETTINGS = {"lr": 0.1, "beta1": 0.8, "beta2": 0.9, "epsilon": 0.01, "weight_decay": 0.2}


def optimiser(param, **options):
    return torch.optim.AdamW([param], 0.1, (0.8, 0.9), eps=0.01, weight_decay=0.2, **options)


@pytest.mark.parametrize("counts_steps", [False, True])
def test_three_steps_agree_with_pytorch(counts_steps):
    rng = opcase.Rng("adam")
    p, m, v = rng.uniform(shape=9), np.zeros(9), np.zeros(9)
    h = np.ones(1 if counts_steps else 9)
    theirs = torch.tensor(p)
    adam = optimiser(theirs)
    for t in (1, 2, 3):
        theirs.grad = torch.tensor(rng.uniform(shape=9))
        adam.step()
        biases = {"bias1": 1 - 0.8**t, "bias2": 1 - 0.9**t}
        if counts_steps:
            biases = dict.fromkeys(biases, np.nan)
        grad = 4 * theirs.grad.numpy()
        p, h, m, v = adam_w(
            p, h, m, v, grad, **SETTINGS, **biases, scale=4, need_remove_nan=counts_steps
        )
    assert_allclose(p, theirs, rtol=1e-13)
    assert_allclose(m, adam.state[theirs]["exp_avg"], rtol=1e-13)
    assert_allclose(v, adam.state[theirs]["exp_avg_sq"], rtol=1e-13)
    assert_array_equal(h, [4] if counts_steps else p)


def test_only_a_wholly_non_finite_update_is_rolled_back():
    old, velocity, grad = np.ones(3), np.array([1.0, 1, -9]), np.array([np.nan, np.inf, 0])
    fixed = {"bias1": 1, "bias2": 1, "scale": 1, "need_remove_nan": True}
    with np.errstate(all="ignore"):
        p, _, m, v = adam_w(old, np.ones(1), old, velocity, grad, **SETTINGS, **fixed)
    assert_allclose([p, m, v], [[1, 1, np.nan], [1, 1, 0.8], [1, 1, -8.1]])


@pytest.mark.parametrize("maximize", [False, True])
def test_a_translated_fused_step_gives_pytorchs_result(maximize):
    param = torch.linspace(-1, 1, 6, dtype=torch.float64)
    param.grad = param.cos()
    adam = optimiser(param, fused=True, maximize=maximize)
    adam.step()
    with Translated(CALLS) as seen:
        adam.step()
    ((_, inputs, params),) = seen.calls
    inputs["h"] = inputs["h"].astype(float)
    assert_allclose(adam_w(**inputs, **params, bias1=1, bias2=1)[0], param, rtol=1e-12)
