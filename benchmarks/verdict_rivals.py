"""Two common ways to judge a kernel's outputs. Each compares with the rounded float64 reference."""

import numpy as np
import torch

THRESHOLD = 0.003
EPSILON = 1e-9


def _rounded(expected, got):
    """Both in the kernel's dtype. complex32, which is a record, becomes pairs of float16."""
    if got.dtype.names:
        got = np.stack([got["real"], got["imag"]], axis=-1)
        expected = np.stack([expected.real, expected.imag], axis=-1)
    return np.asarray(expected).astype(got.dtype), got


def _tensor(array):
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.copy().view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array.copy())


def assert_close(expected, got):
    """PyTorch's default tolerances. NaN matches NaN, or no case that expects one could pass."""
    try:
        torch.testing.assert_close(_tensor(got), _tensor(expected), equal_nan=True)
    except AssertionError:
        return False
    return True


def diff1_and_diff2(expected, got):
    """MLU-OPS' rule: an output with any non-finite value is judged by those values alone."""
    if got.dtype.kind == "c":
        return all(diff1_and_diff2(part(expected), part(got)) for part in (np.real, np.imag))
    compared = np.float64 if got.dtype == np.float64 else np.float32
    expected, got = (array.astype(compared).astype(np.float64) for array in (expected, got))
    special = ~np.isfinite(got) | ~np.isfinite(expected)
    if special.any():
        return np.array_equal(got[special], expected[special], equal_nan=True)
    error = np.abs(got - expected)
    diff1 = error.sum() / (np.abs(expected).sum() + EPSILON)
    diff2 = np.sqrt((error**2).sum() / ((expected**2).sum() + EPSILON))
    return bool(diff1 <= THRESHOLD and diff2 <= THRESHOLD)


RIVALS = {"assert_close": assert_close, f"DIFF1, DIFF2 ≤ {THRESHOLD}": diff1_and_diff2}


@np.errstate(all="ignore")
def rejecting(expected, outputs):
    """The names of the rivals that reject any of these outputs."""
    pairs = [_rounded(expected[name], got) for name, got in outputs.items()]
    return {name for name, passes in RIVALS.items() if not all(passes(*pair) for pair in pairs)}
