"""Judging a function against a reference, on arrays in memory."""

import inspect

import ml_dtypes
import numpy as np

from opcase import TensorSpec
from opcase.arrays.adapters import adapter_for
from opcase.arrays.neutral import to_host
from opcase.judge.problem import Problem
from opcase.ops.call import Call
from opcase.ops.kernel import Kernel
from opcase.ops.op import Op
from opcase.trial.rules import Rules
from opcase.trial.trial import run

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
# Layouts have their own tests, and these only cost time here.
NO_LAYOUTS = frozenset({"repeat", "strided", "misaligned", "fence"})


def wide(x):
    return x.astype(np.float64) if x.dtype.kind not in "iub" else x


def normal(shape, dtype=np.float32, mean=0.0, sigma=1.0, seed=0):
    return np.random.default_rng(seed).normal(mean, sigma, shape).astype(dtype)


def uniform(shape, low, high, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).uniform(low, high, shape).astype(dtype)


def truncated(y):
    """float32 values cut to bfloat16."""
    return (np.float32(y).view(np.uint32) >> 16).astype(np.uint16).view(BFLOAT16)


class Trial:
    """A reference and its inputs, on which to run kernels. The output `y` is like the first."""

    def __init__(self, reference, *inputs, dtype=None, stored=None, criteria=()):
        self.inputs, self.dtype = inputs, np.dtype(dtype or inputs[0].dtype)
        with np.errstate(all="ignore"):
            self.expected = np.asarray(reference(*map(wide, inputs)))
        arrays = dict(zip(inspect.signature(reference).parameters, inputs, strict=True))
        spec = {name: TensorSpec(x.shape, x.dtype.name) for name, x in arrays.items()}
        spec["y"] = TensorSpec(self.expected.shape, self.dtype.name)
        types = {name: f"{t.dtype}{list(t.shape)}" for name, t in spec.items()}
        known = {} if stored is None else {"y": stored}
        self.op = Op(reference, name="trial", outputs={"y": types.pop("y")}, inputs=types)
        self.problem = Problem(Call.of(self.op, spec), arrays, known, criteria={"y": criteria})

    def result(self, function, unchecked=(), **declared):
        def kernel(*inputs):
            with np.errstate(all="ignore"):
                return np.asarray(function(*inputs)).astype(self.dtype)

        rules = Rules(unchecked=NO_LAYOUTS | set(unchecked))
        return run(self.problem, Kernel(self.op, "mine", kernel, (), **declared), rules)

    def passes(self, function, **declared):
        return self.result(function, **declared).status == "passed"

    def cause(self, function, **declared):
        return self.result(function, **declared).cause

    def off_by(self, error, at=0, **declared):
        """The result for the right output with one element moved."""
        output = self.expected.astype(np.float64)
        output.reshape(-1)[at] += error
        return self.result(lambda *inputs: output, **declared)

    def limit(self, at=0, **declared):
        """The largest error that one element may have, found by bisection to 2%."""
        low, high = 1e-300, 1e4
        while high > 1.02 * low:
            middle = low**0.5 * high**0.5
            if self.off_by(middle, at, **declared).status == "passed":
                low = middle
            else:
                high = middle
        return low


def on_tensors(monkeypatch):
    """Keeps the arrays of NumPy references in PyTorch, so that the verdict computes there."""
    from opcase.arrays.adapters.torch_tensors import placed

    adapter = adapter_for("numpy")
    run = adapter.run

    def run_on_the_host(compute, inputs, how):
        return run(compute, {name: to_host(x) for name, x in inputs.items()}, how)

    monkeypatch.setattr(adapter, "placed", lambda values, device: placed(values, "cpu"))
    monkeypatch.setattr(adapter, "run", run_on_the_host)
