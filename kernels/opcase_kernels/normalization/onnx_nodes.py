"""ONNX's LayerNormalization and RMSNormalization as our ops."""

from functools import partial
from typing import Any

import opcase
from opcase_kernels.common import Array, Record


def _normalization(
    op: str, record: Record, inputs: list[Any], outputs: list[Array], attributes: dict[str, Any]
) -> None:
    x, axis = inputs[0], attributes.get("axis", -1)
    # ONNX normalises over all axes from `axis` on.
    merged = (*x.shape[:axis], -1)
    tensors = {"x": x.reshape(merged)}
    for name, tensor in zip(("weight", "bias"), inputs[1:], strict=False):
        if tensor is not None:
            if tensor.shape != x.shape[axis:]:
                raise opcase.NotSupported(f"{name} is broadcast")
            tensors[name] = tensor.ravel()
    params = {"eps": attributes.get("epsilon", 1e-5)}
    record(op, tensors, params=params, outputs={"y": outputs[0].reshape(merged)})


NODES = {
    "LayerNormalization": partial(_normalization, "layer_norm"),
    "RMSNormalization": partial(_normalization, "rms_norm"),
}
