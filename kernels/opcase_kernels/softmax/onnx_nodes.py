"""ONNX's Softmax and SoftmaxCrossEntropyLoss as our ops."""

from typing import Any

import numpy as np

from opcase_kernels.common import Array, Record, with_absent


def _softmax(
    record: Record, inputs: list[Array], outputs: list[Array], attributes: dict[str, Any]
) -> None:
    params = {"axis": attributes.get("axis", -1)}
    record("softmax", {"x": inputs[0]}, params=params, outputs={"y": outputs[0]})


def _cross_entropy(
    record: Record, inputs: list[Any], outputs: list[Array], attributes: dict[str, Any]
) -> None:
    scores, labels, weight = with_absent(inputs, 3)
    # Axes after the classes are more rows.
    logits = np.moveaxis(scores, 1, -1).reshape(labels.size, scores.shape[1])
    tensors = {"logits": logits, "target": labels.ravel()}
    if weight is not None:
        tensors["weight"] = weight
    params = {
        name: attributes[name] for name in ("reduction", "ignore_index") if name in attributes
    }
    loss = outputs[0].ravel() if params.get("reduction") == "none" else outputs[0]
    record("cross_entropy", tensors, params=params, outputs={"loss": loss})


NODES = {"Softmax": _softmax, "SoftmaxCrossEntropyLoss": _cross_entropy}
