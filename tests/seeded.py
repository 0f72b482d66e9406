import numpy as np


def normal(*shape, dtype=np.float64):
    """Standard normal values, which are the same for the same shape."""
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)
