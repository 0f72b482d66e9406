import itertools
import math

import numpy as np
import pytest

import opcase
from opcase_kernels.rnnt.op import rnnt_loss

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def likelihood(probabilities, labels, blank, rnnt_type):
    """The sum over every string of tokens that spells the labels and uses up the frames."""
    frames, total = len(probabilities), 0.0
    length = frames + len(labels) * (rnnt_type == "regular")
    for places in itertools.combinations(range(length), len(labels)):
        t, s, product = 0, 0, 1.0
        for place in range(length):
            if t == frames:  # a label is left over
                product = 0.0
            elif place in places:
                product *= probabilities[t, s, labels[s]]
                s += 1
                if rnnt_type == "constrained":
                    product *= probabilities[t, s, blank]
                t += rnnt_type != "regular"
            else:
                product *= probabilities[t, s, blank]
                t += 1
        total += product
    return total


@pytest.mark.parametrize("rnnt_type", ["regular", "modified", "constrained"])
@pytest.mark.parametrize("blank", [0, 3])
def test_every_pair_of_lengths_against_brute_force(rnnt_type, blank):
    T, S, V = 5, 3, 4
    frames, counts = np.array(list(np.ndindex(T + 1, S + 1))).T
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(len(frames), T, S + 1, V))
    targets = np.where(np.arange(S) < counts[:, None], rng.integers(0, V, (len(frames), S)), -1)
    loss = rnnt_loss(logits, targets, frames, counts, blank=blank, rnnt_type=rnnt_type)
    probabilities = np.exp(logits) / np.exp(logits).sum(axis=3, keepdims=True)
    wanted = [
        likelihood(probabilities[b, : frames[b]], targets[b, : counts[b]], blank, rnnt_type)
        for b in range(len(frames))
    ]
    np.testing.assert_allclose(np.exp(-loss), wanted, rtol=1e-12)


@pytest.mark.parametrize(("T", "S", "V"), [(1, 0, 2), (1, 4, 3), (104, 15, 28)])
def test_uniform_logits_have_a_closed_form(T, S, V):
    loss = rnnt_loss(np.full((1, T, S + 1, V), 900.0), np.ones((1, S), int), None, None)
    assert loss[0] == pytest.approx((S + T) * math.log(V) - math.log(math.comb(S + T - 1, S)))


def test_only_labels_before_the_length_must_be_classes():
    logits, targets = np.zeros((1, 3, 3, 4)), np.array([[1, 4]])
    assert np.isfinite(rnnt_loss(logits, targets, None, np.array([1])))
    with pytest.raises(opcase.BadParam, match="targets holds 4"):
        rnnt_loss(logits, targets, None, np.array([2]))
