"""ONNX's MatMul and Gemm. Vectors become one-row or one-column matrices."""

from typing import Any

import numpy as np

from opcase_kernels.common import Record, with_absent


def _gemm(
    record: Record, inputs: list[Any], outputs: list[Any], attributes: dict[str, Any]
) -> None:
    a, b, c = with_absent(inputs, 3)
    is_trans_a = bool(attributes.get("transA")) and a.ndim > 1
    is_trans_b = bool(attributes.get("transB")) and b.ndim > 1
    a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    shape = (
        *np.broadcast_shapes(a.shape[:-2], b.shape[:-2]),
        a.shape[-1 if is_trans_a else -2],
        b.shape[-2 if is_trans_b else -1],
    )
    tensors = {"a": a, "b": b}
    params = {
        "is_trans_a": is_trans_a,
        "is_trans_b": is_trans_b,
        "alpha": attributes.get("alpha", 1.0),
    }
    if c is not None:
        tensors["c"] = np.broadcast_to(c, outputs[0].shape).reshape(shape).copy()
        params |= {"use_beta": True, "beta": attributes.get("beta", 1.0)}
    record("matmul", tensors, params=params, outputs={"d": outputs[0].reshape(shape)})


NODES = {"Gemm": _gemm, "MatMul": _gemm}
