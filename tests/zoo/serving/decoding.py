"""The other kernels of an inference server. Each takes the name of a bug, or None."""

import math

import numpy as np

_LOG2_E = math.log2(math.e)


def wide(x):
    return x.astype(np.promote_types(x.dtype, np.float32))


def flash(q, k, v, offset, options, bug, mask=None):
    """One sequence, as [heads, tokens, features], in tiles of 16 keys and in base 2."""
    dtype, group = q.dtype, len(q) // len(k)
    q, k, v = wide(q), wide(k).repeat(group, 0), wide(v).repeat(group, 0)
    scale = q.shape[2] ** -0.5 if options["scale"] is None else options["scale"]
    left, right, cap = options["window_left"], options["window_right"], options["softcap"]
    place = np.arange(q.shape[1])[:, None] + offset
    first = place - left + (bug == "window_off_by_one") if left >= 0 else -np.inf
    last = place if options["is_causal"] else place + right if right >= 0 else np.inf
    y = np.zeros((*q.shape[:2], v.shape[2]), q.dtype)
    peak = np.full((*q.shape[:2], 1), -1e30, q.dtype)
    total = np.zeros_like(peak)
    for start in range(0, k.shape[1], 16):
        keys = np.arange(start, min(start + 16, k.shape[1]))
        scores = q @ k[:, keys].swapaxes(1, 2) * scale
        if mask is not None and bug == "cap_after_mask":
            scores = scores + mask[..., keys]
        scores = cap * np.tanh(scores / cap) if cap else scores
        if mask is not None and bug != "cap_after_mask":
            scores = scores + mask[..., keys]
        scores = np.where((first <= keys) & (keys <= last), scores * _LOG2_E, -np.inf)
        earlier, peak = peak, np.maximum(peak, scores.max(-1, keepdims=True))
        decay, weights = np.exp2(earlier - peak), np.exp2(scores - peak)
        total = total * decay + weights.sum(-1, keepdims=True)
        y = y * decay + wide(weights.astype(dtype)) @ v[:, keys]
    is_keyless = total == 0
    total[is_keyless] = 1
    lse = (peak + np.log2(total)) / (1 if bug == "lse_in_base_2" else _LOG2_E)
    return (y / total).astype(dtype), np.where(is_keyless, np.inf, lse)[..., 0]


def outputs_for(spec, dtype):
    return np.zeros(spec["y"].shape, dtype), np.zeros(spec["lse"].shape, spec["lse"].dtype)


def windowed_attention(bug):
    def kernel(
        q, k, v, mask, kv_lengths, *, align, window_left, window_right, softcap, spec, **rest
    ):
        options = dict(rest, window_left=window_left, window_right=window_right, softcap=softcap)
        y, lse = outputs_for(spec, q.dtype)
        if mask is not None:
            mask = (
                np.where(mask, 0, -np.inf).astype(lse.dtype) if mask.dtype == bool else wide(mask)
            )
            mask = np.broadcast_to(mask, (*q.shape[:3], k.shape[2]))
        for b in range(len(q)):
            length = k.shape[2] if kv_lengths is None else kv_lengths[b]
            offset = length - q.shape[2] if align == "bottom_right" else 0
            keys, values = k[b, :, :length], v[b, :, :length]
            own_mask = None if mask is None else mask[b]
            y[b], lse[b] = flash(q[b], keys, values, offset, options, bug, own_mask)
        return y, lse

    return kernel


def varlen_attention(bug):
    def kernel(q, k, v, cu_q, cu_k, *, window_left, window_right, softcap, spec, **rest):
        options = dict(rest, window_left=window_left, window_right=window_right, softcap=softcap)
        y, lse = outputs_for(spec, q.dtype)
        for b in range(len(cu_q) - 1):
            rows, keys = slice(*cu_q[b : b + 2]), slice(*cu_k[b : b + 2])
            offset = 0 if bug == "top_left" else len(k[keys]) - len(q[rows])
            tensors = (tensor.swapaxes(0, 1) for tensor in (q[rows], k[keys], v[keys]))
            own, lse[:, rows] = flash(*tensors, offset, options, bug)
            y[rows] = own.swapaxes(0, 1)
        return y, lse

    return kernel


def paged_attention(bug):
    def kernel(q, k, v, table, lengths, *, window_left, window_right, softcap, spec, **rest):
        options = dict(rest, window_left=window_left, window_right=window_right, softcap=softcap)
        (y, lse), size = outputs_for(spec, q.dtype), k.shape[1]
        for b, length in enumerate(lengths):
            pages = table[b, : -(-length // size)]
            if bug == "page_past_the_last":  # it is masked, so only a bad entry or NaN shows it
                pages = table[b, : length // size + 1]
            keys, values = (
                x[pages].reshape(len(pages) * size, *x.shape[2:]).swapaxes(0, 1) for x in (k, v)
            )
            seen = len(pages) * size if bug == "whole_last_page" else length
            tensors = q[b].swapaxes(0, 1), keys[:, :seen], values[:, :seen]
            own, lse[b] = flash(*tensors, seen - q.shape[1], options, bug)
            y[b] = own.swapaxes(0, 1)
        return y, lse

    return kernel


def moe_route(bug):
    """It takes the last of equals, and lists the best last."""

    def kernel(logits, bias, *, k, scoring, renormalize, spec):
        logits = wide(logits)
        if scoring == "sigmoid":
            scores = 1 / (1 + np.exp(-logits))
        else:
            scores = np.exp(logits - logits.max(-1, keepdims=True))
            scores /= scores.sum(-1, keepdims=True)
        ranked = scores if bias is None else scores + bias
        experts = np.argsort(ranked, kind="stable")[:, -k:]
        weights = np.take_along_axis(ranked if bug == "biased_weights" else scores, experts, -1)
        if renormalize:
            weights /= weights.sum(-1, keepdims=True)
        return weights, experts.astype(spec["experts"].dtype)

    return kernel


def grouped_matmul(bug):
    def kernel(x, w, offsets, *, out):
        group = 0
        for row in range(offsets[-1]):
            while row >= offsets[group]:
                group += 1
                if bug == "empty_group":  # an `if` where a `while` belongs
                    break
            out[0][row] = wide(x[row]) @ wide(w[group])

    return kernel


def dropout(bug):
    def kernel(x, *, p, seed):
        generator = np.random.Generator(np.random.Philox(0 if bug == "mask_of_each_call" else seed))
        count = min(x.size, 1024) if bug == "mask_of_each_block" else x.size
        is_kept = np.resize(generator.random(count) >= p, x.shape)
        return (wide(x) * is_kept * (1 / (1 - p) if p < 1 else 0)).astype(x.dtype)

    return kernel


def sample_tokens(bug):
    """By masking, and Gumbel noise."""

    def kernel(logits, *, temperature, top_k, top_p, seed, spec):
        logits = wide(logits) / temperature
        ranked = -np.sort(-logits)
        weights = np.exp(ranked - ranked[:, :1])
        if top_k and bug != "top_p_of_all":
            weights[:, top_k + (bug == "top_k_off_by_one") :] = 0
        through = np.cumsum(weights / weights.sum(-1, keepdims=True), -1)
        count = (through < top_p).sum(-1, keepdims=True) + 1
        count += {"top_p_one_short": -1, "top_p_one_long": 1}.get(bug, 0)
        count = np.clip(count, 1, top_k + (bug == "top_k_off_by_one") if top_k else logits.shape[1])
        is_kept = logits >= np.take_along_axis(ranked, count - 1, -1)
        noise = np.random.default_rng(seed).gumbel(size=logits.shape)
        return np.where(is_kept, logits + noise, -np.inf).argmax(-1).astype(spec["tokens"].dtype)

    return kernel


def add_rms_norm(bug):
    def kernel(x, residual, weight, *, eps):
        total = (wide(x) + wide(residual)).astype(x.dtype)
        source = wide(x if bug == "mean_of_x_alone" else total)
        y = wide(total) / np.sqrt(np.mean(source * source, -1, keepdims=True) + eps)
        return (y if weight is None else y * wide(weight)).astype(x.dtype), total

    return kernel
