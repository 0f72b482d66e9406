"""How `assert_agrees` judges the fused kernels of fused/, beside two rules that are in use.

`assert_close` compares with the reference in the same dtype, at its defaults. FlashAttention's rule
lets a result be twice as far from the float64 reference as the reference in the same dtype is.
Both see the gradients too, where a problem has them.
"""

import argparse
import copy
import runpy
import sys
import time
import warnings
from collections import Counter
from pathlib import Path

import torch

import opcase

FOLDER = Path(__file__).parent / "fused"


def problems():
    sys.path.insert(0, str(FOLDER))
    files = sorted(path for path in FOLDER.glob("*.py") if path.stem != "parts")
    return [runpy.run_path(str(path))["PROBLEM"] for path in files]


def cast(value, dtype):
    if isinstance(value, torch.nn.Module):
        return copy.deepcopy(value).to(dtype)
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return value.to(dtype) if is_float else value


def outputs_and_gradients(function, inputs, positions):
    given = [x.clone().requires_grad_() if at in positions else x for at, x in enumerate(inputs)]
    returned = function(*given)
    found = list(returned) if isinstance(returned, tuple) else [returned]
    if positions:
        # Whole numbers, which are the same in every dtype.
        generator = torch.Generator().manual_seed(0)
        weights = [torch.randint(-99, 100, y.shape, generator=generator) / 64 for y in found]
        total = sum((y * w.to(y.dtype)).sum() for y, w in zip(found, weights, strict=True))
        found += torch.autograd.grad(total, [given[at] for at in positions])
    return [y.detach() for y in found]


def by_opcase(candidate, reference, inputs, positions):
    opcase.assert_agrees(candidate, reference, *inputs, grad=positions)


def by_assert_close(candidate, reference, inputs, positions):
    got, expected = (outputs_and_gradients(f, inputs, positions) for f in (candidate, reference))
    torch.testing.assert_close(got, expected)


def by_flash_attention(candidate, reference, inputs, positions):
    wide = [cast(x, torch.float64) for x in inputs]
    true = outputs_and_gradients(cast(reference, torch.float64), wide, positions)
    got, own = (outputs_and_gradients(f, inputs, positions) for f in (candidate, reference))
    for ours, theirs, exact in zip(got, own, true, strict=True):
        assert (ours - exact).abs().max() <= 2 * (theirs - exact).abs().max()


CHECKERS = {
    "opcase": by_opcase,
    "`assert_close`": by_assert_close,
    "FlashAttention's rule": by_flash_attention,
}


def trials(seed):
    """Each is a label, whether the candidate is wrong, and the arguments of a checker."""
    for problem in problems():
        for dtype in problem.dtypes:
            wrong = {
                n: f for n, f in problem.wrong.items() if dtype not in problem.left_out.get(n, ())
            }
            for name, candidate in (problem.right | wrong).items():
                torch.manual_seed(seed)
                pair = cast(candidate, dtype), cast(problem.reference, dtype)
                arguments = *pair, problem.make_inputs(dtype), problem.grad or []
                yield f"{problem.name} {dtype} {name}", name in wrong, arguments


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seed", type=int, default=0)
    warnings.simplefilter("ignore")
    totals, rejected, seconds = Counter(), Counter(), Counter()
    for label, is_wrong, arguments in trials(parser.parse_args().seed):
        totals[is_wrong] += 1
        for name, check in CHECKERS.items():
            start, rejects = time.perf_counter(), False
            try:
                check(*arguments)
            except AssertionError:
                rejects = True
            seconds[name] += time.perf_counter() - start
            rejected[name, is_wrong] += rejects
            if name == "opcase" and rejects != is_wrong:
                print("missed:" if is_wrong else "false alarm:", label, file=sys.stderr)
    print("| | Faults caught | False alarms | Time |\n|---|--:|--:|--:|")
    for name in CHECKERS:
        caught, alarms = (f"{rejected[name, each]} of {totals[each]}" for each in (True, False))
        print(f"| {name} | {caught} | {alarms} | {seconds[name]:.1f} s |")


if __name__ == "__main__":
    main()
