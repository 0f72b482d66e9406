"""Count false alarms and catches: opcase, assert_close and MLU-OPS' rule on the same calls.

Correct kernels are the backends numpy, torch and loops (verdict_loops.py). They run the long sums
in verdict_cases/ with several seeds, and the bundled cases with a seed that they do not ship with.
Faulty kernels are the Python ones in tests/zoo/, on the bundled cases. A rival catches one only on
a case where it passes a correct kernel, and has the benefit of opcase's cases and poisoned outputs.

Prints one Markdown table. Exits with 1 if opcase raised a false alarm or missed a fault.
"""

import argparse
import random
import re
import runpy
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import verdict_loops  # noqa: F401 (registers its kernels)
from verdict_rivals import RIVALS, rejecting

import opcase

HERE = Path(__file__).resolve().parent
BUNDLED, ZOO = HERE.parent / "cases", HERE.parent / "tests" / "zoo"
OPCASE = "opcase"
JUDGES = (OPCASE, *RIVALS)
BACKENDS = ("numpy", "torch", "loops")
FLOATS = ("float64", "float32", "float16", "bfloat16")
# These have several right answers, which would count against the rivals unfairly.
AMBIGUOUS = ("topk", "logspace")
# What is wrong with a faulty kernel, by the cause of its failure, if it is not its results.
KINDS = {"not-refused": "guards", "wrong-refusal": "guards", "memory": "memory"}
QUICK_ZOO = ("matmul", "scan", "user_op")


class Table:
    def __init__(self):
        self.rows = defaultdict(Counter)

    def add(self, rows, judges):
        for row in rows:
            self.rows[row].update(["total", *judges])

    def lines(self, title, order):
        yield f"| **{title}** |" + " |" * (1 + len(JUDGES))
        for row in filter(self.rows.__contains__, order):
            counts = (f"{self.rows[row][column]:,}" for column in ("total", *JUDGES))
            yield f"| {row} | {' | '.join(counts)} |"


def reseeded(files, seed, folder):
    """The files' valid calls, with other data."""
    copies = []
    for file in files:
        text = file.read_text()
        # A case that chose its seed, or that has its data in other files, stays as it is.
        if re.search(r"^seed:|\bpath:", text, re.MULTILINE):
            copies.append(file)
            continue
        copies.append(folder / f"{file.parent.name}_{file.stem}_seed{seed}.prototxt")
        text = text.replace('reuse: "', f'reuse: "{file.parent}/')
        copies[-1].write_text(f"{text}\nseed: {seed}\n")
    return opcase.load(*copies)


def correct_cases(seeds, quick, folder):
    long_sums = sorted((HERE / "verdict_cases").glob("*.prototxt"))
    bundled = [f for f in sorted(BUNDLED.glob("*/*.prototxt")) if f.parent.name not in AMBIGUOUS]
    sample = random.Random(0).sample
    batches = [(long_sums, seed) for seed in seeds]
    batches.append((sample(bundled, 12) if quick else bundled, seeds[0]))
    for files, seed in batches:
        cases = reseeded(files, seed, folder)
        yield from sample(cases, 20) if quick else cases


def float_type(case):
    parts = {"complex128": "float64", "complex64": "float32", "complex32": "float16"}
    dtypes = (parts.get(t.dtype, t.dtype) for t in case.spec.values() if t)
    return next((dtype for dtype in dtypes if dtype in FLOATS), "integers")


def judge_correct(cases):
    table = Table()
    for case in cases:
        if case.expects_refusal or not any(x.size for x in case.expected().values()):
            continue
        for backend in BACKENDS:
            verdict = case.run(backend)
            if verdict.status == "skipped":
                continue
            alarms = rivals_rejecting(case, backend, verdict)
            if not verdict:
                alarms.add(OPCASE)
                print(f"false alarm: {case.name}/{backend}\n{verdict.message}\n", file=sys.stderr)
            table.add([float_type(case), f"`{backend}`", "all"], alarms)
    return table


def rivals_rejecting(case, backend, verdict):
    try:
        return rejecting(case.expected(), case.call(backend))
    except (opcase.BadParam, opcase.NotSupported):
        return set(RIVALS) if verdict.cause == "refused" else set()
    except AssertionError:
        # Anyone sees an exception or a wrong shape. Comparing values does not see stray writes.
        return set() if verdict.cause == "memory" else set(RIVALS)


def may_gain_a_catcher(case, backend, caught):
    """Whether another rival might object. One call costs far less than a test with its reruns."""
    try:
        return not case.expects_refusal and rejecting(case.expected(), case.call(backend)) - caught
    except (opcase.BadParam, opcase.NotSupported, AssertionError):
        return True


def catchers(backend, cases, sound):
    caught = set()
    for case in cases:
        if OPCASE in caught and not may_gain_a_catcher(case, backend, caught):
            continue
        verdict = case.run(backend)
        if verdict.status == "failed":
            caught.add(OPCASE)
        if verdict.status != "skipped" and not case.expects_refusal:
            if alarms := rivals_rejecting(case, backend, verdict) - caught:
                caught |= alarms - rejecting(case.expected(), case.call(sound))
            if len(caught) == len(JUDGES):
                break
    return caught


def fails_guards(plugin, op, backend):
    command = [Path(sys.executable).with_name("opcase"), "guards", op]
    done = subprocess.run([*command, "--plugin", plugin, "--backend", backend], capture_output=True)
    return done.returncode == 1


def judge_faulty(quick):
    table = Table()
    sys.path.append(str(ZOO))  # its plugins import a module beside them
    for plugin in sorted(ZOO.glob("*.py")):
        # Compiled kernels may crash, and these tests share one process.
        if "load_library" in plugin.read_text() or (quick and plugin.stem not in QUICK_ZOO):
            continue
        own_cases = ZOO / f"{plugin.stem}_cases"
        for backend, (op, cause, _) in runpy.run_path(str(plugin)).get("EXPECTED", {}).items():
            cases = opcase.load(own_cases if own_cases.is_dir() else BUNDLED / op)
            caught = catchers(backend, cases, "reference" if own_cases.is_dir() else "numpy")
            if OPCASE not in caught and fails_guards(plugin, op, backend):
                caught.add(OPCASE)
            if OPCASE not in caught:
                print(f"missed: {backend}", file=sys.stderr)
            table.add([f"wrong {KINDS.get(cause, 'results')}", "all"], caught)
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--quick", action="store_true", help="run a small sample")
    parser.add_argument("--seeds", type=int, default=5, help="how many, for the long sums")
    parser.add_argument("--first-seed", type=int, default=1)
    parser.add_argument("--only", choices=["correct", "faulty"])
    args = parser.parse_args()
    seeds = range(args.first_seed, args.first_seed + (1 if args.quick else max(args.seeds, 1)))
    started = time.perf_counter()
    correct, faulty = Table(), Table()
    if args.only != "faulty":
        with tempfile.TemporaryDirectory() as folder:
            correct = judge_correct(correct_cases(seeds, args.quick, Path(folder)))
    if args.only != "correct":
        faulty = judge_faulty(args.quick)

    print(f"| | Of | {' | '.join(JUDGES)} |\n|---|" + "--:|" * (1 + len(JUDGES)))
    groups = [*FLOATS, "integers", *(f"`{backend}`" for backend in BACKENDS), "all"]
    print(*correct.lines("Tests of correct kernels that fail", groups), sep="\n")
    kinds = ["wrong results", "wrong memory", "wrong guards", "all"]
    print(*faulty.lines("Faulty kernels caught", kinds), sep="\n")
    print(f"\n{time.perf_counter() - started:.0f} s, {time.process_time():.0f} s of CPU time")
    faults = faulty.rows["all"]
    return int(correct.rows["all"][OPCASE] > 0 or faults[OPCASE] < faults["total"])


if __name__ == "__main__":
    sys.exit(main())
