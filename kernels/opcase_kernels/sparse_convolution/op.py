"""Signatures and references of sparse convolution and of its rule book."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.common import Array, Shape, present
from opcase_kernels.declaring import floats, gradient_of
from opcase_kernels.gathering import check_indices, padded, ranks


def _sites(rng: opcase.Rng, L: int, batch: int, input_space: Shape) -> Array:
    """One from each of L stretches of the space, so that they are distinct."""
    ends = np.arange(L + 1) * (batch * math.prod(input_space)) // L
    flat = rng.integers(ends[:-1], ends[1:], L)[rng.permutation(L)]
    return np.stack(np.unravel_index(flat, (batch, *input_space)), 1)


def _output_space(
    input_space: Shape, filter_space: Shape, pad: Shape, stride: Shape, dilation: Shape
) -> Shape:
    axes = zip(input_space, filter_space, pad, stride, dilation, strict=True)
    return tuple((size + 2 * pad - d * (k - 1) - 1) // s + 1 for size, k, pad, s, d in axes)


def _check(transpose: int, inverse: int) -> None:
    if transpose or inverse:
        raise opcase.NotSupported("get_indice_pairs implements neither transpose nor inverse")


_SIZES = {"dimnb": 5, "batch": 2, "L": 37, "input_space": (3, 4, 5), "filter_space": (3, 3, 3)}
_SPACES = "pad", "stride", "dilation", "input_space", "filter_space", "output_space"


@opcase.op(
    inputs={"indices": Tensor("int32[L, 4]", data=_sites)},
    outputs={
        "out_indices": Tensor(
            "int32[room, 4]", unspecified=lambda expected: expected["out_indices"] < 0
        ),
        "pairs": "int32[prod(filter_space), 2, L]",
        "indice_num": "int32[prod(filter_space)]",
    },
    defaults={
        **_SIZES,
        **dict.fromkeys(_SPACES[:3], (1, 1, 1)),
        "output_space": _output_space,
        "room": lambda L, sub_m, batch, filter_space, output_space: (
            L if sub_m else min(L * math.prod(filter_space), batch * math.prod(output_space))
        ),
    },
    where=[
        "dimnb == 5 and sub_m in (0, 1) and L <= batch * prod(input_space)",
        *(f"len({name}) == 3 and min({name}) >= {int(name != 'pad')}" for name in _SPACES),
        "not sub_m or output_space == input_space and stride == (1, 1, 1)",
    ],
    check=_check,
    hints=["num_act_out"],
)
def get_indice_pairs(
    indices: Array, *, batch: int, input_space: Shape, spec: opcase.Spec, **p: Any
) -> Any:
    """The rule book of a convolution on distinct sites (batch, d, h, w).

    The output sites are those that any input reaches, in rising order; with `sub_m` they are the
    inputs. For each tap, `pairs` has indice_num inputs by rising index, their outputs, and then -1.
    It is mmcv's get_indice_pairs in three dimensions, with both orders fixed.
    """
    check_indices("indices", indices, np.array([batch, *input_space]))
    if len(np.unique(indices, axis=0)) < len(indices):
        raise opcase.BadParam("indices names a site twice")
    taps = np.indices(p["filter_space"]).reshape(3, -1).T[:, None]
    places, remainders = np.divmod(indices[:, 1:] + p["pad"] - taps * p["dilation"], p["stride"])
    space = batch, *p["output_space"]
    tap, source = np.nonzero(((remainders == 0) & (places >= 0) & (places < space[1:])).all(-1))
    reached = np.ravel_multi_index((indices[source, 0], *places[tap, source].T), space)
    sites = np.ravel_multi_index(tuple(indices.T), space) if p["sub_m"] else np.unique(reached)
    is_site = np.isin(reached, sites)
    tap, source, reached = tap[is_site], source[is_site], reached[is_site]
    order, slot = np.argsort(sites), ranks(tap)
    pairs = np.full((len(taps), 2, len(indices)), -1)
    pairs[tap, 0, slot] = source
    pairs[tap, 1, slot] = order[np.searchsorted(sites[order], reached)]
    room = present(spec, "out_indices").shape[0]
    out_indices = padded(np.stack(np.unravel_index(sites, space), 1), room, -1)
    return out_indices, pairs, np.bincount(tap, minlength=len(taps))


def _pair_counts(kernel: Shape, L: int, num_active_out: int, sub_m: int) -> Shape:
    """From none to all. A submanifold's middle tap has every site."""
    taps, most = math.prod(kernel), min(L, num_active_out)
    quarters = [4 if sub_m and tap == taps // 2 else (3 * tap + 2) % 5 for tap in range(taps)]
    return tuple(most * share // 4 for share in quarters)


def _pairs(
    rng: opcase.Rng, shape: Shape, indice_num: Shape, num_active_out: int, sub_m: int
) -> Array:
    pairs = np.full(shape, -1)
    for tap, count in enumerate(indice_num):
        pairs[tap, :, :count] = [rng.permutation(n)[:count] for n in (shape[2], num_active_out)]
        if sub_m and tap == shape[0] // 2:
            pairs[tap, :, :count] = np.arange(count)
    return pairs


def _taps(pairs: Array, indice_num: Shape, outputs: int) -> Iterator[tuple[Array, Array]]:
    """For each tap, the rows of the input and of the output that it joins."""
    for (sources, targets), count in zip(pairs, indice_num, strict=True):
        check_indices("pairs", sources[:count], pairs.shape[2])
        check_indices("pairs", targets[:count], outputs)
        yield sources[:count], targets[:count]


def _convolved(x: Array, w: Array, taps: Iterator[tuple[Array, ...]], rows: int) -> Array:
    y = np.zeros_like(x, shape=(rows, len(w)))
    matrices = w.reshape(*w.shape[:2], math.prod(w.shape[2:])).T
    for matrix, (sources, targets) in zip(matrices, taps, strict=True):
        np.add.at(y, targets, x[sources] @ matrix)
    return y


_LAYOUTS = "DHWCN", "NDHWC", "NCDHW", "HWCN", "NHWC", "NCHW"
_FILTER = Tensor("F[K, C, *kernel]", layouts=_LAYOUTS, layout="DHWCN")
_PAIRS = Tensor("int32[prod(kernel), 2, L]", data=_pairs)
_X, _Y = "F[L, C]", "F[num_active_out, K]"
_COMMON = floats(
    "sub_m in (0, 1) and len(indice_num) == prod(kernel) > 0",
    "0 <= min(indice_num) and max(indice_num) <= min(L, num_active_out)",
    "not sub_m or L == num_active_out and len(indice_num) % 2 == 1",
    "not sub_m or indice_num[len(indice_num) // 2] == max(indice_num)",
    L=13,
    C=5,
    K=4,
    kernel=(3, 1, 3),
    indice_num=_pair_counts,
    num_active_out=lambda L, sub_m: L if sub_m else L + 4,
)


@opcase.op(inputs={"x": _X, "w": _FILTER, "pairs": _PAIRS}, outputs={"y": _Y}, **_COMMON)
def indice_convolution_forward(
    x: Array, w: Array, pairs: Array, *, indice_num: Shape, num_active_out: int
) -> Array:
    """For each tap t and its first indice_num[t] pairs (i, o), adds x[i] times that tap to y[o].

    It is mmcv's and spconv's indice_conv, but the filter may have any of these layouts, the counts
    are a parameter, and there is no `inverse`.
    """
    return _convolved(x, w, _taps(pairs, indice_num, num_active_out), num_active_out)


@opcase.op(
    inputs={"dy": _Y, "w": _FILTER, "pairs": _PAIRS},
    outputs={"dx": _X},
    **_COMMON,
    **gradient_of("indice_convolution_forward"),
)
def indice_convolution_backward_data(
    dy: Array, w: Array, pairs: Array, *, indice_num: Shape
) -> Array:
    """The gradient of indice_convolution_forward in x: half of mmcv's indice_conv_backward."""
    reversed_taps = (tap[::-1] for tap in _taps(pairs, indice_num, len(dy)))
    return _convolved(dy, w.swapaxes(0, 1), reversed_taps, pairs.shape[2])


@opcase.op(
    inputs={"x": _X, "dy": _Y, "pairs": _PAIRS},
    outputs={"dw": _FILTER},
    **_COMMON,
    message="indice_convolution_backward_param",
    **gradient_of("indice_convolution_forward", "y", "w"),
)
def indice_convolution_backward_filter(
    x: Array, dy: Array, pairs: Array, *, indice_num: Shape, spec: opcase.Spec
) -> Array:
    """The gradient of indice_convolution_forward in w: the other half of mmcv's backward.

    MLU-OPS' own baseline is wrong for a kernel that is not square.
    """
    by_tap = [dy[targets].T @ x[sources] for sources, targets in _taps(pairs, indice_num, len(dy))]
    return np.stack(by_tap, -1).reshape(present(spec, "dw").logical_shape)
