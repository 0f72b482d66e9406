"""ONNX's BatchNormalization, in inference, as `sync_batchnorm_elemt`."""

from typing import Any

import numpy as np

import opcase
from opcase_kernels.common import Array, Record, working


def _batch_normalization(
    record: Record, inputs: list[Array], outputs: list[Array], attributes: dict[str, Any]
) -> None:
    if attributes.get("training_mode"):
        raise opcase.NotSupported("in training, BatchNormalization is several of our ops")
    weight, bias, mean, variance = map(working, inputs[1:])
    invstd = 1 / np.sqrt(variance + attributes.get("epsilon", 1e-5))
    x, y = np.moveaxis(inputs[0], 1, -1), np.moveaxis(outputs[0], 1, -1)
    tensors = {"x": x, "mean": mean, "invstd": invstd, "weight": weight, "bias": bias}
    record("sync_batchnorm_elemt", tensors, outputs={"y": y})


NODES = {"BatchNormalization": _batch_normalization}
