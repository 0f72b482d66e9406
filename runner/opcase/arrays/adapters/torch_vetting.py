"""Raising on the host where an op would assert on its device, which ends a CUDA context."""

from collections.abc import Iterator
from typing import Any

import torch

from opcase.arrays.trees import flat, mapped

# These take a tensor, an axis and indices along it.
_ALONG_AN_AXIS = frozenset(
    {"gather", "scatter", "scatter_add", "scatter_reduce"}
    | {"index_select", "index_add", "index_copy", "index_fill", "index_reduce"}
)
_BY_A_LIST = frozenset({"index", "index_put", "_index_put_impl", "_unsafe_index"})
# These assert on the values of their operands too, and are rare enough to be tried on the host.
_TRIED_ON_THE_HOST = frozenset(
    {"_embedding_bag", "_embedding_bag_forward_only", "take", "put", "masked_scatter"}
    | {"repeat_interleave", "segment_reduce", "max_unpool2d", "max_unpool3d", "_ctc_loss"}
    | {"multi_margin_loss", "multilabel_margin_loss_forward", "binary_cross_entropy"}
    | {"multinomial", "bernoulli", "poisson", "_assert_async"}
)
_VETTED = _ALONG_AN_AXIS | _BY_A_LIST | _TRIED_ON_THE_HOST
_VETTED |= {"embedding", "nll_loss_forward", "nll_loss2d_forward"}


def may_assert(op: Any, name: str) -> bool:
    return name in _VETTED or _is_foreign(op)


def _is_foreign(op: Any) -> bool:
    return getattr(op, "namespace", "aten") not in ("aten", "prims", "higher_order")


def vet(op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> None:
    """Raises what the op would on the host. One that the host lacks raises too."""
    for indices, least, end in _ranges(name, args):
        if indices.numel() and bool(((indices < least) | (indices >= end)).any()):
            raise IndexError(f"an index of {name} is outside [{least}, {end})")
    tensors = [x for x in flat([args, kwargs]) if isinstance(x, torch.Tensor)]
    has_indices = any(x.dtype in (torch.int32, torch.int64) for x in tensors)
    is_tried = name in _TRIED_ON_THE_HOST or (_is_foreign(op) and has_indices)
    if is_tried and not all(x.is_cpu for x in tensors):
        op(*mapped(_on_host, args), **mapped(_on_host, kwargs))


def _ranges(name: str, args: Any) -> Iterator[tuple[torch.Tensor, int, int]]:
    """Each tensor of indices, with the least that it may have and the end of its range."""
    if name in _ALONG_AN_AXIS:
        length = args[0].shape[args[1]] if args[0].dim() else 1
        yield args[2], -length if name == "index_fill" else 0, length
    elif name in _BY_A_LIST:
        axis = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, -args[0].shape[axis], args[0].shape[axis]
            axis += index.dim() if is_mask else 1
    elif name == "embedding":
        yield args[1], 0, len(args[0])
    elif name.startswith("nll_loss"):
        scores, target, ignored = args[0], args[1], args[4]
        yield target[target != ignored], 0, scores.shape[min(scores.dim() - 1, 1)]


def _on_host(value: Any) -> Any:
    return value.cpu() if isinstance(value, torch.Tensor) else value
