import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from opcase_kernels.attention import op
from opcase_kernels.attention.torch_calls import CALLS
from seeded import normal
from translated_calls import Translated


def close(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-13)


Q, K, V, DY = normal(2, 4, 3, 8), normal(2, 2, 5, 8), normal(2, 2, 5, 6), normal(2, 4, 3, 6)
BOOL_MASK = normal(2, 1, 3, 5) > -0.5
BOOL_MASK[1, 0, 1] = False


def ours(q, k, v, dy, mask=None, kv_lengths=None, **params):
    with np.errstate(invalid="ignore"):
        y = op.attention(q, k, v, mask, kv_lengths, **params)
        return y, *op.attention_backward(q, k, v, mask, kv_lengths, dy, **params)


def torchs(q, k, v, dy, mask=None, **params):
    leaves = [torch.tensor(x, requires_grad=True) for x in (q, k, v)]
    mask = None if mask is None else torch.as_tensor(mask)
    y = scaled_dot_product_attention(*leaves, mask, enable_gqa=True, **params)
    y.backward(torch.tensor(dy))
    return y.detach(), *(leaf.grad for leaf in leaves)


@pytest.mark.parametrize(
    "options",
    [{}, {"is_causal": True}, {"scale": 0.9}, {"mask": BOOL_MASK}, {"mask": normal(1, 4, 1, 5)}],
)
def test_attention_and_its_gradients_match_torch(options):
    close(ours(Q, K, V, DY, **options), torchs(Q, K, V, DY, **options))


@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
def test_a_ragged_batch_matches_each_sequence_on_its_own(align):
    k, v = K.copy(), V.copy()
    k[0, :, 2:] = v[0, :, 2:] = np.nan
    y, dq, dk, dv = ours(Q, k, v, DY, None, np.array([2, 5]), is_causal=True, align=align)
    for b, length in enumerate([2, 5]):
        mask = torch.ones(3, length, dtype=torch.bool).tril(
            0 if align == "top_left" else length - 3
        )
        expected = torchs(Q[b], K[b, :, :length], V[b, :, :length], DY[b], mask)
        close((y[b], dq[b], dk[b, :, :length], dv[b, :, :length]), expected)
    assert not dk[0, :, 2:].any() and not dv[0, :, 2:].any()


def replayed(call):
    return getattr(op, call.op)(**{"mask": None} | call.inputs, kv_lengths=None, **call.params)


@pytest.mark.parametrize("options", [{"is_causal": True, "scale": 0.9}, {"mask": normal(3, 5)}])
def test_captured_calls_replay_to_what_torch_computed(options):
    with Translated(CALLS) as seen:
        expected = torchs(Q, K, -K, np.cos(Q), **options)
    y, gradients = map(replayed, seen.calls)
    close((y, *gradients), expected)


def test_a_call_with_dropout_is_not_captured():
    q = torch.tensor(Q)
    with torch.inference_mode(), Translated(CALLS) as seen:
        scaled_dot_product_attention(q, q, q, dropout_p=0.5)
        assert not seen.calls
        scaled_dot_product_attention(q, q, q)
    assert [call.op for call in seen.calls] == ["attention"]


def test_every_call_is_one_that_torch_has():
    assert all(hasattr(torch.ops.aten, call) for call in CALLS)


@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
def test_a_large_call_gives_in_blocks_what_torch_does(align):
    rng, (L, S) = np.random.default_rng(0), (500, 400)
    q, k, v = (rng.normal(size=(2, heads, n, 4)) for heads, n in ((2, L), (1, S), (1, S)))
    mask, lengths = rng.normal(size=(1, 2, 1, S)), np.array([60, S])
    with np.errstate(invalid="ignore"):
        y = op.attention(q, k, v, mask, lengths, is_causal=True, align=align)
    length = lengths[:, None, None, None]
    last = np.arange(L)[:, None] + (length - L) * (align == "bottom_right")
    added = np.where((np.arange(S) <= last) & (np.arange(S) < length), mask, -np.inf)
    expected = scaled_dot_product_attention(*map(torch.tensor, (q, k, v, added)), enable_gqa=True)
    np.testing.assert_allclose(y, expected, atol=1e-12)
