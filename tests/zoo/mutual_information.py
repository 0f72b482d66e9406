"""Mutual information and RNN-T kernels with one bug each. A backend is named after its bug."""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import as_strided

import opcase

FORWARD, BACKWARD = "mutual_information_forward", "mutual_information_backward"
TILE = 32

workspaces = {}
answers = {}


def guard(bug, op, spec, boundary):
    """Refuse a bad call, and return the boxes of a good one."""
    spec = dict(spec)
    if bug == "no_index_dtype_guard" and boundary is not None:
        spec["opt_boundary"] = replace(spec["opt_boundary"], dtype="int64")
    if bug == "no_batch_guard" and spec["ans_grad"] and len(spec["ans_grad"].shape) == 1:
        del spec["ans_grad"]
    try:
        opcase.validate(op, spec)
    except opcase.NotSupported as refusal:
        if bug == "one_status_for_all":
            raise opcase.BadParam(str(refusal)) from None
        raise
    (B, S, width), T = spec["px"].shape, spec["py"].shape[2]
    if bug == "modified_refused" and width == T:
        raise opcase.NotSupported("px must have T + 1 columns")
    limits = np.array([S, T, S, T])
    if boundary is None:
        return np.tile(limits * [0, 0, 1, 1], (B, 1))
    rows = boundary.astype(np.int32 if bug == "range_checked_in_32_bits" else np.int64)
    if bug != "no_range_guard" and ((rows < 0) | (rows > limits)).any():
        raise opcase.BadParam("opt_boundary is out of range")

    if bug == "int64_read_as_int32":
        rows = np.ascontiguousarray(boundary).view(np.int32).ravel()[: 4 * B].reshape(B, 4)
    elif bug == "boundary_ignored":
        rows[:] = 0, 0, S, T
    elif bug == "begin_ignored":
        rows[:, :2] = 0
    elif bug == "end_exclusive":
        rows[:, 3] = np.maximum(rows[:, 3] - 1, rows[:, 1])
    elif bug == "first_row_for_all":
        rows[1:] = rows[:1]
    return np.clip(rows, 0, limits)


def diagonals(rows, columns):
    """The anti-diagonals of a box, counted from 1 so that a frame fits around it."""
    for k in range(rows + columns - 1):
        s = np.arange(max(0, k - columns + 1), min(k + 1, rows))
        yield s + 1, k - s + 1


def framed(values, shape, fill):
    frame = np.full((shape[0] + 2, shape[1] + 2), fill, values.dtype)
    frame[1 : 1 + values.shape[0], 1 : 1 + values.shape[1]] = values
    return frame


def log_add(bug, a, b):
    if bug == "nan_from_two_minus_infs":
        return np.maximum(a, b) + np.log1p(np.exp(-np.abs(a - b)))
    total = np.logaddexp(a, b)
    if bug == "float16_accumulator":
        return total.astype(np.float16)
    return total.astype(np.float32) if bug == "float32_inside" else total


def fill_box(bug, px, py, p, box):
    s0, t0, s1, t1 = box
    d = p.shape[1] - px.shape[1]
    shape = s1 - s0 + 1, t1 - t0 + 1
    # RNN-T has -inf in px's last column, so skipping that column goes unnoticed there.
    x_stop = t1 if bug == "last_px_column_skipped" else t1 + 1 - d
    x = framed(px[s0:s1, t0:x_stop], shape, -np.inf)
    y = framed(py[s0 : s1 + 1, t0:t1], shape, -np.inf)
    sums = np.full_like(x, -np.inf)
    if bug == "padding_read" and t0:
        sums[1:-1, 0], y[1:-1, 0] = p[s0 : s1 + 1, t0 - 1], py[s0 : s1 + 1, t0 - 1]
    sums[1, 1] = 0
    for s, t in list(diagonals(*shape))[1:]:
        by_x = sums[s - 1, t - d] + x[s - 1, t - d]
        sums[s, t] = log_add(bug, by_x, sums[s, t - 1] + y[s, t - 1])
    columns = shape[1]
    if bug == "tile_tail_dropped" and columns > TILE:
        columns -= columns % TILE
    if bug == "p_cleared_outside":
        p[:] = 0
    p[s0 : s1 + 1, t0 : t0 + columns] = sums[1:-1, 1 : 1 + columns]


def forward(bug, px, py, opt_boundary, p, *, spec, out):
    boxes = guard(bug, FORWARD, spec, opt_boundary)
    ans = out[1]
    if bug == "strides_ignored":
        px = as_strided(px, strides=np.empty(px.shape, px.dtype).strides)
    if bug == "empty_means_zero" and not (px.size and py.size):
        ans[:] = 0
        return
    if bug == "grid_from_largest_box":
        px = px[:, : boxes[:, 2].max()]
    key = px.ctypes.data, py.ctypes.data, tuple(spec.values())
    if bug == "cached_by_address" and key in answers:
        p[:], ans[:] = answers[key]
        return
    for b, (s0, t0, s1, t1) in enumerate(boxes):
        if s0 <= s1 and t0 <= t1:
            with np.errstate(all="ignore"):
                fill_box(bug, px[b], py[b], p[b], boxes[b])
            ans[b] = p[b, s1, t1]
        elif bug != "inverted_ans_unwritten":
            ans[b] = 0
    if bug == "ans_overrun" and len(ans) % 2:  # stores go in pairs
        as_strided(ans, (len(ans) + 1,))[-1] = 0
    if bug == "cached_by_address":
        answers.clear()
        answers[key] = p.copy(), ans.copy()


def weights(bug, exponents, is_long):
    values = np.exp(exponents)
    if bug == "biased_exp_when_long" and is_long:
        values *= 1 + 1e-5
    return np.where(np.isfinite(values), values, 0)


def box_gradients(bug, b, px, py, p, seed):
    """The gradients of px, py and the first point, for one item cropped to its box."""
    d = p.shape[1] - px.shape[1]
    p = np.maximum(p, p.dtype.type(-1e30), out=p if bug == "p_clamped_in_place" else None)
    is_long = min(p.shape) > 8 * TILE
    x = framed(weights(bug, p[:-1, : px.shape[1]] + px - p[1:, d:], is_long), p.shape, 0)
    y = framed(weights(bug, p[:, :-1] + py - p[:, 1:], is_long), p.shape, 0)
    if bug == "py_weight_by_subtraction":  # no bug: fast_rnnt does this on a CPU
        y[1:-1, 1:-2] = 1 - x[:-2, 2 - d : -1 - d]
    grad = np.zeros_like(x)
    if bug == "workspace_not_cleared":
        grad = workspaces.setdefault((b, x.shape, x.dtype), grad)
    grad[-2, -2] += 1 if bug == "ans_grad_ignored" else seed
    for s, t in list(diagonals(*p.shape))[-2::-1]:
        x[s, t] *= grad[s + 1, t + d]
        y[s, t] *= grad[s, t + 1]
        grad[s, t] += x[s, t] + y[s, t]
    return x[1:-2, 1 : -1 - d], y[1:-1, 1:-2], grad[1, 1]


def backward(bug, px, py, opt_boundary, p, ans_grad, *, overwrite_ans_grad, spec, out):
    _, px_grad, py_grad = out
    if bug == "cleared_before_refusing":
        px_grad[...] = py_grad[...] = 0
    boxes = guard(bug, BACKWARD, spec, opt_boundary)
    if bug != "gradients_not_cleared":
        px_grad[...] = py_grad[...] = 0
    d = p.shape[2] - px.shape[2]
    for b, (s0, t0, s1, t1) in enumerate(boxes[: len(ans_grad)]):
        if s0 > s1 or t0 > t1:
            continue
        x_edges, y_edges = np.s_[b, s0:s1, t0 : t1 + 1 - d], np.s_[b, s0 : s1 + 1, t0:t1]
        with np.errstate(all="ignore"):
            px_grad[x_edges], py_grad[y_edges], arrived = box_gradients(
                bug, b, px[x_edges], py[y_edges], p[b, s0 : s1 + 1, t0 : t1 + 1], ans_grad[b]
            )
        if overwrite_ans_grad or bug == "always_overwrites":
            ans_grad[b] = arrived


def rnnt_loss(bug, logits, targets, logit_lengths, target_lengths, *, blank, rnnt_type):
    (B, T, _, _), S = logits.shape, targets.shape[1]
    scores = logits.astype(np.float64 if logits.dtype == np.float64 else np.float32)
    loss = np.empty(B, scores.dtype)
    with np.errstate(all="ignore"):
        scores -= scores.max(axis=3, keepdims=True)
        scores -= np.log(np.exp(scores).sum(axis=3, keepdims=True))
        for b in range(B):
            frames = T if logit_lengths is None else logit_lengths[b]
            count = S if target_lengths is None else target_lengths[b]
            py = scores[b, :, :, blank].T
            px = np.full((count, T + (rnnt_type == "regular")), -np.inf, py.dtype)
            px[:, :T] = scores[b][:, np.arange(count), targets[b, :count]].T
            if rnnt_type == "constrained":
                px += py[1 : count + 1]
            if bug != "label_after_last_frame":
                px[:, frames:] = -np.inf
            p = np.empty((S + 1, T + 1), py.dtype)
            fill_box(bug, px, py, p, (0, 0, count, frames))
            loss[b] = -p[count, frames]
    return loss.astype(logits.dtype)


def register(backend, op):
    function = {FORWARD: forward, BACKWARD: backward, "rnnt_loss": rnnt_loss}[op]
    bug = backend.partition("_")[2]
    guards = op != "rnnt_loss"
    opcase.kernel(op, backend, guards=guards)(partial(function, bug))


EXPECTED = {
    "mi_int64_read_as_int32": ("mutual_information_forward", "values", "int64"),
    "mi_end_exclusive": ("mutual_information_forward", "values", "never written"),
    "mi_begin_ignored": ("mutual_information_forward", "values", "ans: "),
    "mi_boundary_ignored": ("mutual_information_backward", "values", "expected 0,"),
    "mi_first_row_for_all": ("mutual_information_backward", "values", "only batch >="),
    "mi_tile_tail_dropped": ("mutual_information_forward", "values", "only the last column"),
    "mi_strides_ignored": ("mutual_information_forward", "values", "strided"),
    "mi_padding_read": ("mutual_information_forward", "values", "p: "),
    "mi_p_cleared_outside": ("mutual_information_forward", "values", "all zero"),
    "mi_gradients_not_cleared": ("mutual_information_backward", "values", "never written"),
    "mi_inverted_ans_unwritten": ("mutual_information_forward", "values", "never written"),
    "mi_ans_overrun": ("mutual_information_forward", "memory", "overrun by 4 bytes"),
    "mi_p_clamped_in_place": ("mutual_information_backward", "memory", "p was modified"),
    "mi_ans_grad_ignored": ("mutual_information_backward", "values", "scaled by"),
    "mi_always_overwrites": ("mutual_information_backward", "values", "ans_grad: "),
    "mi_float16_accumulator": ("mutual_information_forward", "values", "float16 accuracy"),
    "mi_float32_inside": ("mutual_information_forward", "values", "float32 accuracy"),
    "mi_last_px_column_skipped": ("mutual_information_forward", "values", "only the last column"),
    "mi_nan_from_two_minus_infs": ("mutual_information_forward", "values", "expected -inf"),
    "mi_workspace_not_cleared": ("mutual_information_backward", "values", "same inputs"),
    "mi_cached_by_address": ("mutual_information_forward", "values", "same addresses"),
    "mi_empty_means_zero": ("mutual_information_forward", "values", "never written"),
    "mi_grid_from_largest_box": ("mutual_information_forward", "exception", "zero-size"),
    "mi_biased_exp_when_long": ("mutual_information_backward", "invariant", "sum_to_ans_grad"),
    "mi_modified_refused": ("mutual_information_forward", "refused", "NOT_SUPPORTED"),
    "mi_no_index_dtype_guard": (
        "mutual_information_backward",
        "not-refused",
        "opt_boundary has dtype",
    ),
    "mi_no_batch_guard": ("mutual_information_backward", "not-refused", "ans_grad has shape"),
    "mi_no_range_guard": ("mutual_information_forward", "not-refused", "BAD_PARAM"),
    "mi_range_checked_in_32_bits": ("mutual_information_forward", "not-refused", "BAD_PARAM"),
    "mi_one_status_for_all": ("mutual_information_forward", "wrong-refusal", "gave BAD_PARAM"),
    "mi_cleared_before_refusing": ("mutual_information_backward", "memory", "untouched"),
    "rnnt_label_after_last_frame": ("rnnt_loss", "values", "loss: "),
}

for name in (FORWARD, BACKWARD, "rnnt_loss"):
    register("sound_mutual_information", name)
register("sound_py_weight_by_subtraction", BACKWARD)
for name, (faulty_op, _, _) in EXPECTED.items():
    register(name, faulty_op)
