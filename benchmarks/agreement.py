"""How `assert_agrees` judges modules in KernelBench's form, beside `assert_close`.

Each file of models/ has a `Model`, a `ModelNew` that computes the same in another way, and
`get_inputs`. Both are right. `Model` with its output 2% larger, or its last element left at zero,
is wrong. The peer compares with `Model` in the same dtype, at KernelBench's tolerance of 1e-2.
"""

import argparse
import copy
import runpy
import time
import warnings
from collections import Counter
from pathlib import Path

import torch

import opcase

MODELS = Path(__file__).parent / "models"
DTYPES = ("float32", "float16", "bfloat16")
RIGHT, WRONG = ("itself", "ModelNew"), ("2% scale", "dropped tail")


def scaled(y):
    return (y.double() * 1.02).to(y.dtype)


def without_tail(y):
    """The last element that is not zero anyway."""
    flat = y.flatten().clone()
    flat[flat.nonzero()[-1]] = 0
    return flat.view(y.shape)


def spoilt(model, fault):
    wrong = copy.deepcopy(model)
    wrong.register_forward_hook(lambda module, inputs, output: fault(output))
    return wrong


def example(name, dtype, seed=0):
    """The reference, its inputs, and the candidates by what they are."""
    torch.manual_seed(seed)
    defined, dtype = runpy.run_path(str(MODELS / f"{name}.py")), getattr(torch, dtype)
    model, new = defined["Model"]().to(dtype), defined["ModelNew"]().to(dtype)
    new.load_state_dict(model.state_dict())
    inputs = [x.to(dtype) if x.is_floating_point() else x for x in defined["get_inputs"]()]
    candidates = (model, new, spoilt(model, scaled), spoilt(model, without_tail))
    return model, inputs, dict(zip(RIGHT + WRONG, candidates, strict=True))


def objection(candidate, model, inputs, grad):
    try:
        opcase.assert_agrees(candidate, model, *inputs, grad=grad)
    except AssertionError as error:
        return str(error)
    return ""


def peer_objects(candidate, model, inputs):
    candidate, model = copy.deepcopy((candidate, model))  # a call updates running statistics
    return not torch.allclose(candidate(*inputs), model(*inputs), rtol=1e-2, atol=1e-2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=sorted(p.stem for p in MODELS.glob("*.py")))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", action="append", choices=DTYPES)
    parser.add_argument("--grad", action="store_true", help="check the gradients too")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    ours, peers, start = Counter(), Counter(), time.perf_counter()
    for name in options.names:
        for dtype in options.dtype or DTYPES:
            model, inputs, candidates = example(name, dtype, options.seed)
            for kind, candidate in candidates.items():
                found = objection(candidate, model, inputs, options.grad)
                ours[dtype, kind] += bool(found)
                peers[dtype, kind] += peer_objects(candidate, model, inputs)
                if bool(found) != (kind in WRONG):
                    print(f"{name} in {dtype}, {kind}: {found or 'passed'}", flush=True)
    print(f"\nFailed, of {len(options.names)}: by opcase (by allclose)")
    print(f"{'':10}" + "".join(f"{kind:>14}" for kind in RIGHT + WRONG))
    for dtype in options.dtype or DTYPES:
        cells = (f"{ours[dtype, kind]} ({peers[dtype, kind]})" for kind in RIGHT + WRONG)
        print(f"{dtype:10}" + "".join(f"{cell:>14}" for cell in cells))
    print(f"{time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
