"""Count the failures of right kernels that are not ours, by dtype.

`libraries` runs verdict_libraries.py on the bundled cases, and `ops` fuzzes verdict_user_ops.py.
Each is in two halves, of which one was kept aside while the verdict's rules were worked out.
Prints one Markdown table, and every failure, since a real loss of accuracy is no false alarm.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

import opcase
from opcase.generate.draws import Draws
from opcase.ops.registry import registry
from opcase.options import Options
from opcase.session.session import Session
from opcase.session.tasks.dispatch import run_test

BUNDLED = Path(__file__).resolve().parent.parent / "cases"
DTYPES = ("float32", "float16", "bfloat16")
HALVES = ("tuned", "held_out")


def library_tests(half, args):
    import verdict_libraries

    for op in chosen(verdict_libraries, half, args):
        for case in opcase.load(BUNDLED / op):
            for backend in verdict_libraries.BACKENDS:
                if registry.kernel(op, backend) and not case.expects_refusal:
                    dtype = next(iter(case.spec.values())).dtype
                    yield dtype, f"{case.name}/{backend}", case.run(backend)


def fuzzed_tests(half, args):
    import verdict_user_ops

    session = Session(Options())
    for op in chosen(verdict_user_ops, half, args):
        for dtype in DTYPES:
            kernel = registry.kernel(op, f"aten_{dtype}")
            draws = Draws(kernel.op, kernel, f"{args.seed} {dtype}", session.options)
            for number in range(args.draws):
                recipe = draws.draw()
                shapes = " ".join(str(list(t.shape)) for t in recipe.plan.spec.values())
                result = run_test(session, recipe.test(recipe.plan, kernel.backend))
                yield dtype, f"{op} {dtype} draw {number} {shapes}", result


def chosen(module, half, args):
    return [op for op in getattr(module, half.upper()) if not args.op or op in args.op]


def main():
    sources = {"libraries": library_tests, "ops": fuzzed_tests}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", choices=sources)
    parser.add_argument("--half", choices=HALVES)
    parser.add_argument("--op", action="append")
    parser.add_argument("--draws", type=int, default=200, help="for each op and dtype")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    print(f"| Tests that fail | {' | '.join(DTYPES)} |\n|---|{'--:|' * len(DTYPES)}")
    for source in [args.only] if args.only else sources:
        for half in [args.half] if args.half else HALVES:
            counts = Counter()
            for dtype, name, result in sources[source](half, args):
                counts[dtype, result.status] += 1
                if result.status == "failed":
                    print(f"{name}: {result.cause}\n{result.message}\n", file=sys.stderr)
            cells = (
                f"{counts[d, 'failed']} of {counts[d, 'failed'] + counts[d, 'passed']:,}"
                for d in DTYPES
            )
            print(f"| {source}, {half.replace('_', ' ')} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
