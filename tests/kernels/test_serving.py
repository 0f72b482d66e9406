"""The references of serving ops, against PyTorch and against each other."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import opcase
from opcase_kernels.attention.op import windowed_attention
from opcase_kernels.rnnt.op import rnnt_loss
from opcase_kernels.stochastic.op import sample_tokens

OPTIONS = {"is_causal": True, "window_left": 6, "softcap": 3.0}


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-12)


def test_a_window_and_its_lse_match_torchs_fused_kernel():
    case = opcase.make_case(
        "windowed_attention", F="float64", L=9, S=9, window_left=2, window_right=1
    )
    q, k, v, *_ = case.inputs("torch").values()
    band = torch.ones(9, 9, dtype=torch.float64).triu(-2).tril(1).log()
    case.check(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=band))


def dense(q, k, v):
    """One sequence of [tokens, heads, features]."""
    tensors = (tensor.swapaxes(0, 1)[None] for tensor in (q, k, v))
    y, lse = windowed_attention(*tensors, None, None, align="bottom_right", **OPTIONS)
    return y[0].swapaxes(0, 1), lse[0]


def test_packed_sequences_equal_dense_ones():
    case = opcase.make_case("varlen_attention", F="float64", S=40, **OPTIONS)
    (q, k, v, at_q, at_k), expected = case.inputs().values(), case.expected()
    parts = (np.split(x, at[1:-1]) for x, at in ((q, at_q), (k, at_k), (v, at_k)))
    y, lse = zip(*map(dense, *parts), strict=True)
    assert_close(np.concatenate(y), expected["y"])
    assert_close(np.concatenate(lse, 1), expected["lse"])


def test_a_paged_cache_equals_a_dense_one():
    case = opcase.make_case("paged_attention", F="float64", L=2, page_size=5, **OPTIONS)
    (q, *caches, table, lengths), expected = case.inputs().values(), case.expected()
    for b, length in enumerate(lengths):
        y, lse = dense(q[b], *(np.concatenate(cache[table[b]])[:length] for cache in caches))
        assert_close(y, expected["y"][b])
        assert_close(lse, expected["lse"][b])


def test_routing_matches_the_softmax_of_torchs_top_k():
    def route(logits, bias, *, k):
        best, experts = logits.topk(k)
        return best.softmax(-1), experts

    assert opcase.make_case("moe_route", I="int64", k=3).run(route, framework="torch")


def test_add_rms_norm_matches_torch():
    case = opcase.make_case("add_rms_norm", F="float64", weight=opcase.TensorSpec((17,), "float64"))
    x, residual, weight = case.inputs("torch").values()
    case.check((functional.rms_norm(x + residual, [17], weight, 1e-6), x + residual))


@pytest.mark.parametrize(
    ("params", "shares"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, np.array([1, 16, 4, 9]) / 30),
        ({"top_k": 3}, np.array([0, 4, 2, 3]) / 9),
        ({"top_p": 0.75}, np.array([0, 4, 2, 3]) / 9),
        ({"top_k": 3, "top_p": 0.75}, np.array([0, 4, 0, 3]) / 7),
    ],
)
def test_sampling_has_the_shares_worked_by_hand(params, shares):
    tokens = sample_tokens(np.tile(np.log([1.0, 4, 2, 3]), (20_000, 1)), **params)
    np.testing.assert_allclose(np.bincount(tokens, minlength=4) / 20_000, shares, rtol=0.1)


@pytest.mark.parametrize("rnnt_type", ["regular", "modified", "constrained"])
def test_finite_differences_confirm_the_rnnt_gradient(rnnt_type):
    case = opcase.make_case("rnnt_loss_backward", F="float64", rnnt_type=rnnt_type, B=1, T=4, S=2)
    logits, targets, *_, dloss = case.inputs().values()
    steps = 1e-6 * np.eye(logits.size).reshape(-1, *logits.shape[1:])
    ahead, behind = (
        rnnt_loss(logits + step, targets.repeat(len(step), 0), None, None, rnnt_type=rnnt_type)
        for step in (steps, -steps)
    )
    slopes = dloss * (ahead - behind) / 2e-6
    np.testing.assert_allclose(case.expected()["dlogits"].ravel(), slopes, atol=1e-7)
