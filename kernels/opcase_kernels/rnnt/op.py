"""The transducer loss and its gradient, as a mutual information lattice over log-probabilities."""

from typing import Any, Literal, NamedTuple

import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.common import FLOATS, Array, Inputs, Shape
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


RnntType = Literal["regular", "modified", "constrained"]

_LOGITS = "F[B, T, S + 1, V]"
_INPUTS: Inputs = {
    "logits": Tensor(
        _LOGITS,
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
}
_SHARED: dict[str, Any] = {
    "dtypes": {"F": FLOATS, "I": ["int32", "int64"]},
    "defaults": {"B": 3, "T": 7, "S": 4, "V": 6},
    "where": ["S >= 0", "0 <= blank < V"],
    "opt_in": ["blank", "rnnt_type"],
}


class _Alignments(NamedTuple):
    """The lattice of a batch's alignments, with what its edges were made from."""

    # [B, S + 1, T, V].
    log_probs: Array
    # With zeros for their padding.
    targets: Array
    px: Array
    py: Array
    lattice: Lattice


def _alignments(
    logits: Array,
    targets: Array,
    logit_lengths: Array | None,
    target_lengths: Array | None,
    blank: int,
    rnnt_type: RnntType,
) -> _Alignments:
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
    return _Alignments(log_probs, targets, px, py, lattice)


@opcase.op(
    inputs=_INPUTS, outputs={"loss": "F[B]"}, work="B * T * (S + 1) * (4 * V + 8)", **_SHARED
)
def rnnt_loss(
    logits: Array,
    targets: Array,
    logit_lengths: Array | None,
    target_lengths: Array | None,
    *,
    blank: int = 0,
    rnnt_type: RnntType = "regular",
) -> Array:
    """Minus the log-probability of each item's targets, summed over all their alignments.

    With L = log_softmax(logits) over V, it is -ans of mutual_information_forward for
    px[s, t] = L[t, s, targets[s]], py[s, t] = L[t, s, blank] and the box (0, 0, labels, frames).
    A regular alignment ends on a blank. In a modified one each label takes a frame, and a
    constrained one also pays that frame's blank, py[s + 1, t]. With no alignment the loss is inf.
    Absent lengths are T and S. A length outside 0..T or 0..S is BAD_PARAM, and so is a label
    outside 0..V-1 before its item's length; the padding after it may hold anything.
    """
    *_, px, py, lattice = _alignments(
        logits, targets, logit_lengths, target_lengths, blank, rnnt_type
    )
    return -at(lattice.path_sums(px, py), lattice.last)


def _without_alignment(
    logits: Array,
    targets: Array,
    logit_lengths: Array | None,
    target_lengths: Array | None,
    blank: int,
    rnnt_type: RnntType,
) -> Array:
    lengths = (logit_lengths, target_lengths)
    loss = rnnt_loss(logits, targets, *lengths, blank=blank, rnnt_type=rnnt_type)
    return np.asarray(np.isinf(loss)[:, None, None, None])


@opcase.op(
    inputs={**_INPUTS, "dloss": "F[B]"},
    outputs={"dlogits": Tensor(_LOGITS, unspecified=_without_alignment)},
    forward="rnnt_loss",
    gradients={"dlogits": "logits", "dloss": "loss"},
    work="B * T * (S + 1) * (8 * V + 16)",
    **_SHARED,
)
def rnnt_loss_backward(
    logits: Array,
    targets: Array,
    logit_lengths: Array | None,
    target_lengths: Array | None,
    dloss: Array,
    *,
    blank: int = 0,
    rnnt_type: RnntType = "regular",
) -> Array:
    """The gradient of rnnt_loss, from its inputs. It is zero in the padding.

    That of an item with no alignment may hold anything.
    """
    log_probs, targets, px, py, lattice = _alignments(
        logits, targets, logit_lengths, target_lengths, blank, rnnt_type
    )
    x_share, y_share = lattice.shares(px, py, lattice.path_sums(px, py))
    flow = lattice.flow(x_share, y_share, lattice.last * dloss[:, None, None])
    # How much of the incoming gradient passes through each label, and through each blank.
    by_label = np.where(lattice.x_edges, x_share * lattice.x_ends(flow)[1], 0)[..., : py.shape[2]]
    by_blank = np.where(lattice.y_edges, y_share * lattice.y_ends(flow)[1], 0)
    if rnnt_type == "constrained":
        by_blank[:, 1:] += by_label
    used = by_blank[..., None] * (np.arange(logits.shape[3]) == blank)
    used[:, :-1] += by_label[..., None] * (np.arange(logits.shape[3]) == targets[..., None, None])
    total = used.sum(3, keepdims=True)
    return np.where(total == 0, 0, np.exp(log_probs) * total - used).swapaxes(1, 2)
