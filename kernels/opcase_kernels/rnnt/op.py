"""The transducer loss, as a mutual information lattice over log-probabilities."""

from typing import Literal

import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.common import FLOATS, Array, Shape
from opcase_kernels.mutual_information.lattice import Lattice, at


def labels(rng: opcase.Rng, shape: Shape, V: int, blank: int) -> Array:
    """Any class but the blank, where there is another."""
    return np.asarray((blank + rng.integers(1, max(V, 2), shape)) % V)


def frame_counts(rng: opcase.Rng, B: int, T: int) -> Array:
    return np.where(np.arange(B) == B - 1, T, rng.integers((T + 1) // 2, T + 1, B))


def label_counts(
    rng: opcase.Rng, B: int, S: int, T: int, logit_lengths: Array | None, rnnt_type: str
) -> Array:
    """Ragged, and few enough for the frames to hold an alignment."""
    frames = np.full(B, T) if logit_lengths is None else np.maximum(logit_lengths, 0)
    most = S * (frames > 0) if rnnt_type == "regular" else np.minimum(S, frames)
    return np.where(np.arange(B) == B - 1, most, rng.integers(most // 2, most + 1, B))


def within(lengths: Array | None, B: int, size: int, extra: int = 0) -> Array:
    """[B, size + extra]: true for each item's first `length + extra` places."""
    lengths = np.full(B, size) if lengths is None else lengths
    return np.asarray(np.arange(size + extra) < lengths[:, None] + extra)


def padded_logits(
    B: int, T: int, S: int, V: int, logit_lengths: Array | None, target_lengths: Array | None
) -> Array:
    used = within(logit_lengths, B, T)[:, :, None] & within(target_lengths, B, S, 1)[:, None]
    return np.broadcast_to(~used[..., None], (B, T, S + 1, V))


@opcase.op(
    inputs={
        "logits": Tensor(
            "F[B, T, S + 1, V]",
            data=lambda rng, shape: rng.uniform(-3, 3, shape),
            special=[-np.inf, 100.0],
            unread=padded_logits,
        ),
        "targets": Tensor(
            "I[B, S]",
            data=labels,
            unread=lambda B, S, target_lengths: ~within(target_lengths, B, S),
        ),
        "logit_lengths": Tensor("I[B]?", data=frame_counts),
        "target_lengths": Tensor("I[B]?", data=label_counts),
    },
    outputs={"loss": "F[B]"},
    dtypes={"F": FLOATS, "I": ["int32", "int64"]},
    defaults={"B": 3, "T": 7, "S": 4, "V": 6},
    where=["S >= 0", "0 <= blank < V"],
    opt_in=["blank", "rnnt_type"],
    work="B * T * (S + 1) * (4 * V + 8)",
)
def rnnt_loss(
    logits: Array,
    targets: Array,
    logit_lengths: Array | None,
    target_lengths: Array | None,
    *,
    blank: int = 0,
    rnnt_type: Literal["regular", "modified", "constrained"] = "regular",
) -> Array:
    """Minus the log-probability of each item's targets, summed over all their alignments.

    With L = log_softmax(logits) over V, it is -ans of mutual_information_forward for
    px[s, t] = L[t, s, targets[s]], py[s, t] = L[t, s, blank] and the box (0, 0, labels, frames).
    A regular alignment ends on a blank. In a modified one each label takes a frame, and a
    constrained one also pays that frame's blank, py[s + 1, t]. With no alignment the loss is inf.
    Absent lengths are T and S. A length outside 0..T or 0..S is BAD_PARAM, and so is a label
    outside 0..V-1 before its item's length; the padding after it may hold anything.
    """
    (B, T, _, V), S = logits.shape, targets.shape[1]
    frames = np.full(B, T) if logit_lengths is None else logit_lengths
    counts = np.full(B, S) if target_lengths is None else target_lengths
    targets = np.where(within(counts, B, S), targets, 0)
    ranges = (
        ("logit_lengths", frames, T),
        ("target_lengths", counts, S),
        ("targets", targets, V - 1),
    )
    for name, values, most in ranges:
        for value in values[(values < 0) | (values > most)]:
            raise opcase.BadParam(f"{name} holds {value}, out of range 0..{most}")

    shifted = logits - logits.max(axis=3, keepdims=True)
    log_probs = (shifted - np.log(np.exp(shifted).sum(axis=3, keepdims=True))).swapaxes(1, 2)
    px = np.take_along_axis(log_probs[:, :S], targets[:, :, None, None], axis=3)[..., 0]
    py = log_probs[..., blank]
    if rnnt_type == "regular":
        px = np.pad(px, ((0, 0), (0, 0), (0, 1)))
        px = np.where(np.arange(T + 1) < frames[:, None, None], px, -np.inf)
    elif rnnt_type == "constrained":
        px = px + py[:, 1:]
    lattice = Lattice(px, py, np.stack([0 * counts, 0 * frames, counts, frames], axis=1))
    return -at(lattice.path_sums(px, py), lattice.last)
