"""`assert_agrees` on the card. test_card.py runs these in a process of their own."""

import gc

import pytest
import torch

import opcase
from card.plugin import counters
from opcase.arrays import neutral


def randn(*shape, seed=0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.bfloat16().to("card")


def norm(x, w):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], w, eps=1e-6)


def attention(q, k, v, fault=0):
    scores = q @ k.mT / q.shape[-1] ** 0.5
    hidden = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1 + fault)
    return scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v


def kernel_of(reference, *fault):
    return lambda *inputs: reference(*(x.float() for x in inputs), *fault).bfloat16()


def cause(*arguments, **options):
    try:
        opcase.assert_agrees(*arguments, **options)
    except AssertionError as error:
        return error.cause
    return ""


def peer(kernel, reference, *inputs):
    expected = reference(*(x.double() for x in inputs))
    torch.testing.assert_close(kernel(*inputs), expected.bfloat16(), rtol=0.1, atol=0.1)


def cost(function, *arguments):
    """The most bytes that a call adds to the card, and the bytes that it copies to or from it."""
    held = counters.peak_bytes = counters.bytes_held
    counters.bytes_crossed = 0
    function(*arguments)
    return counters.peak_bytes - held, counters.bytes_crossed


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(("fault", "expected"), [(0, ""), (1, "values")])
def test_a_verdict_leaves_no_memory_for_the_collector(grad, fault, expected):
    inputs = [randn(2, 4, 48, 16, seed=seed) for seed in range(3)]
    arguments = kernel_of(attention, fault), attention, *inputs
    cause(*arguments, grad=grad)  # which leaves the tables of noise on the card
    gc.collect()
    held = counters.bytes_held
    gc.disable()
    try:
        assert cause(*arguments, grad=grad) == expected
        assert counters.bytes_held == held
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("reference", "shapes"), [(norm, [(1024, 1024), (1024,)]), (attention, [(8, 256, 128)] * 3)]
)
def test_a_pass_stays_on_the_card_within_three_times_the_peers_memory(
    monkeypatch, reference, shapes
):
    # A model's norm has 32 times as many elements.
    monkeypatch.setattr(neutral, "_BLOCK_ON_A_DEVICE", neutral._BLOCK_ON_A_DEVICE // 32)
    inputs = [randn(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    arguments = kernel_of(reference), reference, *inputs
    (peak, crossed), (peers_peak, _) = (
        cost(opcase.assert_agrees, *arguments),
        cost(peer, *arguments),
    )
    assert peak < 3 * peers_peak
    assert crossed < sum(x.nbytes for x in inputs) / 2


@pytest.mark.parametrize(("fault", "expected"), [(0, ""), (1, "values")])
def test_gradients_that_are_judged_with_an_excerpt(fault, expected):
    inputs = [randn(2, 32, 32, 128, seed=seed) for seed in range(3)]

    def eager(q, k, v):
        return attention(q, k, v, fault)

    assert cause(eager, attention, *inputs, grad=True) == expected


@pytest.mark.parametrize(("fault", "expected"), [(0, ""), (1, "values")])
def test_a_reference_that_the_card_has_no_room_for(monkeypatch, fault, expected):
    inputs = [randn(32, 256, 4, seed=seed) for seed in range(3)]

    def by_head(*inputs):
        return torch.stack(
            [kernel_of(attention, fault)(*head) for head in zip(*inputs, strict=True)]
        )

    monkeypatch.setattr(counters, "capacity", counters.bytes_held + 32 * 256 * 256 * 8)
    with pytest.raises(torch.OutOfMemoryError):
        peer(by_head, attention, *inputs)
    assert cause(by_head, attention, *inputs) == expected
