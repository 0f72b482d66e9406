"""PyTorch's matrix products. `linear`, `matmul` and `einsum` reach the dispatcher as these."""

from typing import Any

from torch import Tensor

from opcase_kernels.common import Record


def _product(record: Record, a: Tensor, b: Tensor, *_: Any, **__: Any) -> None:
    record("matmul", _as_matrices(a, b))


def _product_and_sum(
    record: Record,
    c: Tensor,
    a: Tensor,
    b: Tensor,
    *_: Any,
    beta: float = 1,
    alpha: float = 1,
    **__: Any,
) -> None:
    if not a.is_floating_point():
        return
    inputs = _as_matrices(a, b)
    addend = c.unsqueeze(-1) if b.dim() == 1 else c
    inputs["c"] = addend.expand(*a.shape[:-1], inputs["b"].shape[-1])
    record("matmul", inputs, params={"use_beta": True, "alpha": float(alpha), "beta": float(beta)})


def _as_matrices(a: Tensor, b: Tensor) -> dict[str, Tensor]:
    return {"a": a.unsqueeze(0) if a.dim() == 1 else a, "b": b.unsqueeze(1) if b.dim() == 1 else b}


CALLS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), _product),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _product_and_sum),
}
