"""Signatures and references of the dispatch of samples to experts."""

from typing import Any

import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.common import Array
from opcase_kernels.declaring import floats
from opcase_kernels.drawing import between
from opcase_kernels.gathering import ranks

_GATES = {"gates": Tensor("F[samples]", data=between(0.05, 1))}
_EACH = "int32[samples]"
_EXPERTS = Tensor(_EACH, data=lambda rng, shape, num_experts: rng.integers(0, num_experts, shape))
_ROUTES = {"experts": _EXPERTS, "places": Tensor(_EACH, data=lambda experts: ranks(experts))}
_SAMPLES, _BUFFER = "F[samples, hidden]", "F[num_experts * capacity, hidden]"
_RULE = "min(samples, capacity, hidden, num_experts) >= 0"
_SIZES: dict[str, Any] = {"samples": 13, "hidden": 7, "num_experts": 3}
_SIZES["capacity"] = lambda samples, num_experts: samples // num_experts + 1


def _routes(experts: Array, places: Array, p: dict[str, Any]) -> tuple[Array, Array]:
    """The samples that are routed, and their rows in the buffer."""
    num_experts, capacity = p["num_experts"], p["capacity"]
    is_routed = (experts >= 0) & (experts < num_experts) & (places >= 0) & (places < capacity)
    return np.flatnonzero(is_routed), (experts * capacity + places)[is_routed]


def _is_any_samples_value(gates: Array, experts: Array, places: Array, x: Array, **p: Any) -> Array:
    """The elements that hold the value of any of the samples that share their row."""
    routed, rows = _routes(experts, places, p)
    got = p["out"]["dispatch"]
    is_right = np.zeros(got.shape, bool)
    matches = np.isclose(got[rows], gates[routed, None] * x[routed], 2 * p["roundoff"], 0)
    np.logical_or.at(is_right, rows, matches)
    return is_right


@opcase.op(
    inputs={**_GATES, **_ROUTES, "x": _SAMPLES, "dispatch": _BUFFER},
    outputs={"dispatch": _BUFFER},
    **floats(_RULE, "samples <= num_experts * capacity", **_SIZES),
    accept={"dispatch": _is_any_samples_value},
)
def moe_dispatch_forward(
    gates: Array, experts: Array, places: Array, x: Array, dispatch: Array, **p: Any
) -> Array:
    """Writes each sample, times its gate, over row expert * capacity + place. Other rows stay.

    A sample whose expert or place is out of range is dropped. Where samples share a row, each
    element may be any one's. It is Tutel's dispatch; mmcv and torchvision have no such kernel.
    """
    routed, rows = _routes(experts, places, p)
    # Of the samples that share a row, the last wins.
    rows, from_the_end = np.unique(rows[::-1], return_index=True)
    winners = routed[::-1][from_the_end]
    dispatch[rows] = gates[winners, None] * x[winners]
    return dispatch


@opcase.op(
    inputs={**_GATES, **_ROUTES, "ddispatch": _BUFFER},
    outputs={"dx": _SAMPLES},
    **floats(_RULE, **_SIZES),
)
def moe_dispatch_backward_data(
    gates: Array, experts: Array, places: Array, ddispatch: Array, **p: Any
) -> Array:
    """Each sample's row times its gate, or 0 if it was dropped.

    That is the gradient of moe_dispatch_forward in x, unless samples share a row.
    """
    routed, rows = _routes(experts, places, p)
    dx = np.zeros_like(ddispatch, shape=(len(gates), ddispatch.shape[1]))
    dx[routed] = gates[routed, None] * ddispatch[rows]
    return dx


@opcase.op(
    inputs={**_ROUTES, "x": _SAMPLES, "ddispatch": _BUFFER},
    outputs={"dgates": "F[samples]"},
    **floats(_RULE, **_SIZES),
)
def moe_dispatch_backward_gate(
    experts: Array, places: Array, x: Array, ddispatch: Array, **p: Any
) -> Array:
    """The dot product of each sample with its row, or 0 if it was dropped.

    That is the gradient of moe_dispatch_forward in the gates, unless samples share a row.
    """
    routed, rows = _routes(experts, places, p)
    dgates = np.zeros_like(x, shape=len(x))
    dgates[routed] = (ddispatch[rows] * x[routed]).sum(1)
    return dgates
