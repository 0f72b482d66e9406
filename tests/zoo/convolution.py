"""Convolution kernels with one bug each. `bug` names the backend; `sound_convolution` has none."""

import itertools
import math

import numpy as np

import opcase

WINOGRAD_B = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]], np.float32)
WINOGRAD_G = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]], np.float32) / 2
WINOGRAD_A = np.array([[1, 1, 1, 0], [0, 1, -1, -1]], np.float32)
TILE = 32

packed_filters = {}


class Windows:
    """The padded input, and each tap's strided window on it."""

    def __init__(self, bug, spec, names, params):
        self.x_shape, self.w_shape, self.y_shape = (spec[name].logical_shape for name in names)
        self.bug, self.groups = bug, params["group_count"]
        axes = len(self.x_shape) - 2
        self.stride = params["stride"] or (1,) * axes
        self.dilation = params["dilation"] or (1,) * axes
        self.spans = [
            max((outputs - 1) * stride + (taps - 1) * dilation + 1, 0)
            for outputs, stride, taps, dilation in zip(
                self.y_shape[2:], self.stride, self.w_shape[2:], self.dilation, strict=True
            )
        ]
        pad = params["pad"] or (0,) * axes
        self.before = pad[:axes] if len(pad) == axes or bug == "conv_pad_order" else pad[::2]
        if params["pad_mode"] == "PAD_SAME":
            totals = np.maximum(np.subtract(self.spans, self.x_shape[2:]), 0)
            self.before = (totals + (bug == "conv_same_pads_before")) // 2
        self.inside = (
            ...,
            *(slice(b, b + size) for b, size in zip(self.before, self.x_shape[2:], strict=True)),
        )

    def blank(self, dtype):
        sizes = np.maximum(self.spans, np.add(self.before, self.x_shape[2:]))
        return np.zeros((*self.x_shape[:2], *sizes), dtype)

    def padded(self, x):
        padded = self.blank(x.dtype)
        padded[self.inside] = x
        if self.bug == "conv_row_wraps" and self.before[-1] and x.size:
            # Column -1 is not masked, and in memory it is the end of the row above.
            above = np.roll(x[..., -1], 1, axis=-1)
            padded[(*self.inside[:-1], self.before[-1] - 1)] = above
        return padded

    def taps(self):
        dilation = (1,) * len(self.stride) if self.bug == "conv_no_dilation" else self.dilation
        for tap in itertools.product(*map(range, self.w_shape[2:])):
            axes = zip(tap, dilation, self.stride, self.y_shape[2:], strict=True)
            yield tap, (..., *(slice(r * d, r * d + o * s, s) for r, d, s, o in axes))

    def channels(self):
        """Each group's input and output channels."""
        inputs, outputs = self.w_shape[1], self.w_shape[0] // self.groups
        used = inputs - inputs % TILE if self.bug == "conv_channel_tail" else inputs
        for group in range(self.groups):
            produced = slice(group * outputs, (group + 1) * outputs)
            if self.bug == "conv_groups_interleaved":
                produced = slice(group, None, self.groups)
            yield slice(group * inputs, group * inputs + (used or inputs)), produced


def load(bug, spec, name, array):
    if bug == "conv_strides_ignored" and spec[name].strides and min(spec[name].strides):
        dense = np.empty(array.shape, array.dtype).strides
        array = np.lib.stride_tricks.as_strided(array, strides=dense)
    logical = spec[name].to_logical(array)
    if bug == "conv_filter_layout_ignored" and name == "w":
        logical = array.reshape(logical.shape)
    return logical.astype(np.float64 if array.itemsize == 8 else np.float32)


def mix(weights, images):
    return np.moveaxis(np.tensordot(weights, images, (1, 1)), 0, 1)


def direct(bug, windows, x, w, dtype):
    y, padded = np.zeros(windows.y_shape, x.dtype), windows.padded(x)
    for (tap, window), (read, produced) in itertools.product(windows.taps(), windows.channels()):
        images = padded[:, read][window]
        weights = w[produced, : images.shape[1], *tap]
        if bug == "conv_half_accumulator":
            for channel in np.arange(images.shape[1])[:, None]:
                term = mix(weights[:, channel], images[:, channel])
                y[:, produced] = (y[:, produced] + term).astype(dtype)
        else:
            y[:, produced] += mix(weights, images)
    return y


def winograd(bug, windows, x, w):
    height, width = windows.y_shape[2:]
    rows = (height + 1) // 2
    columns = max(width // 2, 1) if bug == "conv_winograd_edge" else (width + 1) // 2
    padded = np.pad(windows.padded(x), [(0, 0), (0, 0), (0, 1), (0, 1)])
    tiles = np.lib.stride_tricks.sliding_window_view(padded, (4, 4), (2, 3))[:, :, ::2, ::2]
    tiles = WINOGRAD_B @ tiles[:, :, :rows, :columns] @ WINOGRAD_B.T
    products = np.einsum("nchwij,kcij->nkhwij", tiles, WINOGRAD_G @ w @ WINOGRAD_G.T)
    results = (WINOGRAD_A @ products @ WINOGRAD_A.T).swapaxes(3, 4)
    y = np.zeros((*windows.y_shape[:2], height + 1, width + 1), x.dtype)
    y[..., : 2 * rows, : 2 * columns] = results.reshape(*y.shape[:2], 2 * rows, 2 * columns)
    return y[..., :height, :width]


def forward(bug, x, w, bias, spec, params):
    opcase.validate("convolution_forward", spec, **params)
    dtype, windows = x.dtype, Windows(bug, spec, ("x", "w", "y"), params)
    if bug == "conv_empty_like_input" and not spec["y"].size:
        return np.zeros_like(x)
    address = w.ctypes.data, spec["w"]
    x, w = load(bug, spec, "x", x), load(bug, spec, "w", w)
    if bug == "conv_filter_cached":
        w = packed_filters.setdefault(address, w)
    if bug == "conv_filter_flipped":
        w = np.flip(w, range(2, w.ndim))
    is_plain = (windows.stride, windows.dilation, windows.groups) == ((1, 1), (1, 1), 1)
    suits = is_plain and w.shape[2:] == (3, 3) and spec["y"].size and np.isfinite(x).all()
    if suits and params["algo"].endswith("WINOGRAD"):
        y = winograd(bug, windows, x, w)
    else:
        y = direct(bug, windows, x, w, dtype)
    if bias is not None and bug != "conv_bias_dropped":
        y += load(bug, spec, "bias", bias).reshape(-1, *(1,) * (y.ndim - 2))
    stored = spec["y"].from_logical(y).astype(dtype)
    if bug == "conv_block_padding_dirty" and stored.ndim > y.ndim:
        # A vector of whole blocks, whose spare lanes repeat the last channel.
        spare = -y.shape[1] % stored.shape[-1]
        if spare:
            stored[:, -1, ..., -spare:] = stored[:, -1, ..., -spare - 1, None]
    return stored


def check_sizes(bug, op, name, sizes, output, spec, params):
    if bug == "conv_gemm_unguarded" and params["algo"].endswith("GEMM") and not sizes.ndim:
        return
    opcase.validate(op, spec, **params)
    if bug == "conv_sizes_as_int32":
        sizes = np.ascontiguousarray(sizes).view(np.int32)[: len(sizes)]
    if tuple(sizes) != spec[output].shape:
        raise opcase.BadParam(f"{name} is {sizes.tolist()}, not the dims of {output}")


def backward_data(bug, input_sizes, w, dy, spec, params, out):
    check_sizes(bug, "convolution_backward_data", "input_sizes", input_sizes, "dx", spec, params)
    windows = Windows(bug, spec, ("dx", "w", "dy"), params)
    w, dy = load(bug, spec, "w", w), load(bug, spec, "dy", dy)
    padded, touched = windows.blank(dy.dtype), windows.blank(bool)
    for (tap, window), (read, produced) in itertools.product(windows.taps(), windows.channels()):
        share = mix(w[produced, :, *tap].T, dy[:, produced])
        earlier = 0 if bug == "conv_dx_overlap_lost" else padded[:, read][window]
        padded[:, read][window] = earlier + share
        touched[window] = True
    dx = spec["dx"].from_logical(padded[windows.inside]).astype(out.dtype)
    if bug == "conv_dx_not_zeroed":
        out += dx
    elif bug == "conv_dx_gaps_unwritten":
        untouched = spec["dx"].from_logical(~touched[windows.inside])
        out[~untouched] = dx[~untouched]
    else:
        out[...] = dx


def backward_filter(bug, x, filter_sizes, dy, spec, params, out):
    op = "convolution_backward_filter"
    check_sizes(bug, op, "filter_sizes", filter_sizes, "dw", spec, params)
    windows = Windows(bug, spec, ("x", "dw", "dy"), params)
    if bug == "conv_dw_empty_batch" and not len(x):
        return
    padded, dy = windows.padded(load(bug, spec, "x", x)), load(bug, spec, "dy", dy)
    if bug == "conv_dw_batch_tail" and len(dy) > TILE:
        padded, dy = (array[: len(dy) - len(dy) % TILE] for array in (padded, dy))
    dw, summed = np.zeros(windows.w_shape, dy.dtype), (0, *range(2, dy.ndim))
    taps = windows.taps() if math.prod(dy.shape) else ()
    for (tap, window), (read, produced) in itertools.product(taps, windows.channels()):
        images = padded[:, read][window]
        dw[produced, :, *tap] = np.tensordot(dy[:, produced], images, (summed, summed))
    out[...] = spec["dw"].from_logical(dw).astype(out.dtype)


def register(backend, op):
    @np.errstate(all="ignore")
    def returning(first, second, third, *, spec, **params):
        return forward(backend, first, second, third, spec, params)

    @np.errstate(all="ignore")
    def writing(first, second, third, *, spec, out, **params):
        gradient = backward_data if op == "convolution_backward_data" else backward_filter
        gradient(backend, first, second, third, spec, params, out[0])

    opcase.kernel(op, backend, guards=True)(returning if op == "convolution_forward" else writing)


EXPECTED = {
    "conv_filter_flipped": ("convolution_forward", "values", "elements are wrong"),
    "conv_same_pads_before": ("convolution_forward", "values", "elements are wrong"),
    "conv_pad_order": ("convolution_forward", "values", "elements are wrong"),
    "conv_no_dilation": ("convolution_forward", "values", "elements are wrong"),
    "conv_groups_interleaved": ("convolution_forward", "values", "elements are wrong"),
    "conv_bias_dropped": ("convolution_forward", "values", "elements are wrong"),
    "conv_channel_tail": ("convolution_forward", "values", "elements are wrong"),
    "conv_strides_ignored": ("convolution_forward", "values", "with strided buffers"),
    "conv_row_wraps": ("convolution_forward", "values", "elements are wrong"),
    "conv_block_padding_dirty": ("convolution_forward", "values", "padded channels"),
    "conv_half_accumulator": ("convolution_forward", "values", "elements are wrong"),
    "conv_winograd_edge": ("convolution_forward", "values", "only the last column"),
    "conv_filter_layout_ignored": ("convolution_forward", "values", "elements are wrong"),
    "conv_filter_cached": ("convolution_forward", "values", "other data at the same addresses"),
    "conv_empty_like_input": ("convolution_forward", "shape", "y has shape"),
    "conv_sizes_as_int32": ("convolution_backward_data", "refused", "input_sizes"),
    "conv_dx_overlap_lost": ("convolution_backward_data", "values", "elements are wrong"),
    "conv_dx_not_zeroed": ("convolution_backward_data", "values", "never written"),
    "conv_dx_gaps_unwritten": ("convolution_backward_data", "values", "never written"),
    "conv_gemm_unguarded": ("convolution_backward_filter", "not-refused", "must be rank 1"),
    "conv_dw_empty_batch": ("convolution_backward_filter", "values", "never written"),
    "conv_dw_batch_tail": ("convolution_backward_filter", "values", "elements are wrong"),
}

for faulty, (its_op, _, _) in EXPECTED.items():
    register(faulty, its_op)
for direction in ("forward", "backward_data", "backward_filter"):
    register("sound_convolution", f"convolution_{direction}")
