"""Ops that are judged by their distribution."""

import itertools

import numpy as np
import pytest

import opcase
from opcase import Tensor, make_case


@opcase.op(
    inputs={"x": "F[rows, n]"},
    outputs={"y": "F[rows, n]"},
    dtypes={"F": ["float32", "float16"]},
    defaults={"rows": 8, "n": 64},
    random="seed",
)
def seeded_dropout(x, *, p: float = 0.3, seed: int = 0):
    return x * (np.random.default_rng(seed).random(x.shape) >= p) / (1 - p)


@opcase.op(
    inputs={
        "weights": Tensor("float32[rows, n]", data=lambda rng, shape: rng.uniform(0, 1, shape))
    },
    outputs={"token": "int64[rows]"},
    defaults={"rows": 16, "n": 6},
    random=True,
)
def sample(weights):
    edges = np.cumsum(weights, -1)
    return (edges < np.random.rand(len(weights), 1) * edges[:, -1:]).sum(-1)


def dropout(draw=lambda rng, shape: rng.random(shape), rate=1, gain=1):
    def kernel(x, *, p, seed):
        kept = draw(np.random.Generator(np.random.Philox(seed)), x.shape) >= p * rate
        return np.where(kept, x * np.float32(gain / (1 - p)), 0).astype(x.dtype)

    return kernel


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("shape", [(1, 1), (8, 64), (3, 1000)])
def test_dropout_with_another_generator_passes(dtype, shape):
    assert make_case("seeded_dropout", F=dtype, rows=shape[0], n=shape[1]).run(dropout())


@pytest.mark.parametrize(
    "kernel",
    [
        pytest.param(dropout(rate=1.1), id="rate"),
        pytest.param(dropout(gain=1.01), id="scale"),
        pytest.param(dropout(lambda rng, shape: rng.random(shape[1])), id="same_in_each_row"),
        pytest.param(dropout(lambda rng, s: np.tile(rng.random((s[0], 16)), 4)), id="each_block"),
        pytest.param(dropout(lambda rng, s: np.random.default_rng(0).random(s)), id="each_call"),
        pytest.param(lambda x: x.copy(), id="none"),
    ],
)
def test_a_wrong_dropout_fails(kernel):
    assert make_case("seeded_dropout").run(kernel).cause == "distribution"


def gumbel(power):
    seeds = itertools.count()

    def kernel(weights):
        noise = np.random.default_rng(next(seeds)).gumbel(size=weights.shape)
        return (power * np.log(weights) + noise).argmax(-1)

    return kernel


def test_a_sampler_is_judged_by_its_frequencies():
    assert make_case("sample").run(gumbel(1))
    assert make_case("sample").run(gumbel(1.5)).cause == "distribution"
    assert make_case("sample").run(lambda weights: weights.argmax(-1)).cause == "distribution"


def test_a_reference_that_is_random_by_accident_is_named():
    @opcase.op(inputs={"x": "float32[n]"}, outputs={"y": "float32[n]"})
    def noisy(x):
        return x + np.random.default_rng().random(x.shape) / 100

    verdict = make_case("noisy").run(lambda x: x.copy())
    assert verdict.cause == "reference"
    assert "the reference is random" in verdict.message
