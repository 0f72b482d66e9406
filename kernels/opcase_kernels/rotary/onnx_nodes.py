"""ONNX's RotaryEmbedding as our op."""

from typing import Any

import numpy as np

from opcase_kernels.common import Array, Record, with_absent


def _rotary_embedding(
    record: Record, inputs: list[Any], outputs: list[Array], attributes: dict[str, Any]
) -> None:
    x, cos, sin, positions = with_absent(inputs, 4)
    y = outputs[0]
    if x.ndim == 3:
        x, y = (t.reshape(*t.shape[:2], attributes["num_heads"], -1).swapaxes(1, 2) for t in (x, y))
    if positions is None:
        # The tables then have a row for each token of each sequence.
        batch, tokens, pairs = cos.shape
        positions = np.arange(batch * tokens, dtype=np.int64).reshape(batch, tokens)
        cos, sin = cos.reshape(-1, pairs), sin.reshape(-1, pairs)
    record(
        "rotary_embedding",
        {"x": x, "cos": cos, "sin": sin, "positions": positions},
        params={"interleaved": bool(attributes.get("interleaved", 0))},
        outputs={"y": y},
    )


NODES = {"RotaryEmbedding": _rotary_embedding}
