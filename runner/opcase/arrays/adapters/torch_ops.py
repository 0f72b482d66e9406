"""What opcase needs to know about each of PyTorch's ops, to widen and to trace it."""

from functools import cache
from typing import Any, NamedTuple

import torch

from opcase.arrays.adapters.torch_vetting import may_assert
from opcase.arrays.adapters.torch_wide_forms import WIDE_FORMS
from opcase.arrays.disturbance import Kind

# The ops at which a small change of a float can make a large change of the result.
_THRESHOLDS = frozenset(
    {"sign", "sgn", "floor", "ceil", "round", "trunc", "sort", "topk", "max", "min"}
    | {"max_pool2d_with_indices", "max_pool3d_with_indices", "threshold_backward"}
    | {"lt", "le", "gt", "ge", "eq", "ne", "argmax", "argmin", "_local_scalar_dense"}
)
# Those that only choose values, move them or change their sign, and so never round.
_EXACT = _THRESHOLDS | (
    {"clone", "copy", "_to_copy", "cat", "stack", "repeat", "flip", "roll", "tril", "triu"}
    | {"constant_pad_nd", "reflection_pad2d", "replication_pad2d", "im2col"}
    | {"index", "index_select", "gather", "embedding", "masked_select", "masked_fill", "where"}
    | {"amax", "amin", "maximum", "minimum", "clamp", "clamp_min", "isnan", "isinf"}
    | {"relu", "hardtanh", "abs", "neg", "fill", "zero", "scatter", "index_copy", "index_put"}
    | {"slice_backward", "select_backward", "nll_loss_backward", "unsafe_split"}
    | {"empty_like", "zeros_like", "ones_like", "full_like", "new_empty", "new_zeros", "new_full"}
)
# The fused ops that a kernel may well compute in steps. PyTorch's decompositions have the steps.
_FUSED = frozenset(
    {"gelu", "silu", "mish", "softplus", "elu", "hardswish", "glu", "logsumexp", "lerp"}
    | {"gelu_backward", "silu_backward", "mish_backward", "softplus_backward", "glu_backward"}
    | {"sigmoid_backward", "tanh_backward", "addcmul", "addcdiv"}
    | {"_softmax", "_safe_softmax", "_log_softmax"}
    | {"_softmax_backward_data", "_log_softmax_backward_data"}
    | {"native_layer_norm", "native_group_norm", "native_batch_norm"}
    | {"native_layer_norm_backward", "native_group_norm_backward", "native_batch_norm_backward"}
    | {"cudnn_batch_norm", "cudnn_batch_norm_backward"}
    | {"mse_loss", "smooth_l1_loss", "binary_cross_entropy_with_logits"}
)
# These add to some elements of their first argument, and leave the others as they are.
SCATTERS = ("index_add", "scatter_add")
_KINDS = {
    **dict.fromkeys(("add", "sub", "rsub"), Kind.ADD),
    **dict.fromkeys(("sum", "mean", "cumsum", *SCATTERS), Kind.SUM),
    **dict.fromkeys(("var", "var_mean", "linalg_vector_norm"), Kind.SUM),
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv"), Kind.PRODUCT),
    **dict.fromkeys(("convolution", "convolution_backward"), Kind.CONVOLUTION),
    **dict.fromkeys(("exp", "exp2"), Kind.EXPONENTIAL),
    "mul": Kind.MULTIPLY,
    "div": Kind.DIVIDE,
}
# These, and whatever has a name above, are continuous. Any other op might not be.
_SMOOTH = frozenset(
    {"pow", "sqrt", "rsqrt", "reciprocal", "log", "log2", "log1p", "expm1", "erf", "sin", "cos"}
    | {"tanh", "sigmoid", "nll_loss_forward"}
)
_SPECIAL = frozenset({"sort", "topk", *WIDE_FORMS})
_DECIDING = frozenset({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})


class Traits(NamedTuple):
    """One overload of an op."""

    # Without its overload, and the same for the form that works in place.
    name: str
    # None for an op that never rounds.
    kind: Kind | None
    is_view: bool
    is_in_place: bool
    is_fused: bool
    may_jump: bool
    # Whether an operand's values can make it stop its device.
    may_assert: bool
    # Whether, given wide tensors, it needs nothing but to be called, and decides nothing.
    is_ordinary: bool
    # Whether it is not PyTorch's own, or gives memory that such code may fill.
    is_foreign: bool


@cache
def traits_of(op: Any) -> Traits:
    written = str(op.__name__).partition(".")[0]
    name = written.removesuffix("_")
    tags = getattr(op, "tags", ())
    is_exact = name in _EXACT or torch.Tag.inplace_view in tags
    other = Kind.FUNCTION if torch.Tag.pointwise in tags else Kind.ROUTINE
    is_continuous = name in (_EXACT - _THRESHOLDS) | _FUSED | _SMOOTH | _KINDS.keys()
    asserts = may_assert(op, name)
    return Traits(
        name,
        kind=None if is_exact else _KINDS.get(name, other),
        is_view=getattr(op, "is_view", False) or name == "_unsafe_view",
        is_in_place=written != name,
        is_fused=name in _FUSED,
        may_jump=not is_continuous or "mode" in str(op.__name__),  # as div.Tensor_mode
        may_assert=asserts,
        is_ordinary=not (asserts or name in _SPECIAL or _DECIDING.intersection(tags)),
        is_foreign="empty" in name or getattr(op, "namespace", "") not in ("aten", "prims"),
    )
