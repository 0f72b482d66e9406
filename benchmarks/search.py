"""How much of the fault zoo `opcase shrink` reduces and `opcase fuzz` finds, and how quickly.

python benchmarks/search.py [shrink fuzz sound] [the start of an op's name ...]
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from faults import FAULTS

OPCASE = Path(sys.executable).with_name("opcase")
SMALL, SHRINK_SECONDS, FUZZ_SECONDS = 200, 30, 20


def opcase(folder, *words):
    started = time.perf_counter()
    done = subprocess.run([OPCASE, *map(str, words)], cwd=folder, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr, time.perf_counter() - started


def first_failure(folder, fault, flags):
    """Shuffled, so that it is a typical failing test rather than the smallest of a sweep."""
    order = ["--gtest_shuffle", "--gtest_random_seed=1", "--gtest_fail_fast", "--gtest_output=json"]
    for command in (["run", fault.cases], ["guards", fault.op]):
        opcase(folder, *command, *flags, *order, "--no-check=gradient,weak")
        for suite in json.loads(Path(folder, "test_detail.json").read_text())["testsuites"]:
            for test in suite["testsuite"]:
                if "failures" in test:
                    return f"{suite['name']}.{test['name']}"
    raise AssertionError(f"{fault.backend} is not caught")


def shrink(fault):
    flags = ["--plugin", fault.plugin, "--backend", fault.backend]
    with tempfile.TemporaryDirectory() as folder:
        code, out, seconds = opcase(folder, "shrink", first_failure(folder, fault, flags), *flags)
        if code:
            return False, seconds, out.splitlines()[-1]
        elements = int(out.partition(" became ")[2].split()[0])
        is_least = "time budget" not in out and "passes at" in out
        replays = opcase(folder, "run", "shrunk", *flags)[0] == 1
    is_good = replays and seconds < SHRINK_SECONDS and (elements < SMALL or is_least)
    if not is_good:
        return False, seconds, f"{elements} elements, MISSED"
    return True, seconds, "" if elements < SMALL else f"{elements} elements, the least"


def fuzzed(op, *flags):
    with tempfile.TemporaryDirectory() as folder:
        limits = [f"--seconds={FUZZ_SECONDS}", "--max-failures=1", "--shrink-seconds=0", "--seed=1"]
        return opcase(folder, "fuzz", op, *flags, *limits)


def fuzz(fault):
    code, _, seconds = fuzzed(fault.op, "--plugin", fault.plugin, "--backend", fault.backend)
    return code == 1, seconds, "" if code == 1 else "not found"


def sound(kernel):
    code, out, seconds = fuzzed(kernel[0], "--backend", kernel[1])
    return code == 0, seconds, "" if code == 0 else out


def our_kernels():
    for line in opcase(tempfile.gettempdir(), "ops")[1].splitlines():
        backends = line.rpartition("[")[2].rstrip("]").split(", ")
        yield from ((line.partition("(")[0], name) for name in backends if name != "reference")


def measure(title, trial, subjects):
    """`trial` gives whether it succeeded on a subject, its seconds, and a remark to print."""
    with ThreadPoolExecutor(2) as threads:
        outcomes = []
        for subject, outcome in zip(subjects, threads.map(trial, subjects), strict=True):
            outcomes.append(outcome)
            if outcome[2]:
                print(f"  {subject[0]}: {outcome[2]} ({outcome[1]:.0f} s)", flush=True)
    good = [seconds for is_good, seconds, _ in outcomes if is_good]
    print(
        f"{title}: {len(good)} of {len(subjects)}; "
        f"median {statistics.median(good):.1f} s, longest {max(good):.1f} s"
    )


if __name__ == "__main__":
    every_part = ["shrink", "fuzz", "sound"]
    parts = [word for word in sys.argv[1:] if word in every_part] or every_part
    ops = tuple(word for word in sys.argv[1:] if word not in every_part) or ("",)
    faults = [fault for fault in FAULTS if fault.op.startswith(ops)]
    if "fuzz" in parts:
        measure("found by fuzzing", fuzz, faults)
    if "shrink" in parts:
        measure("shrunk", shrink, faults)
    if "sound" in parts:
        kernels = [kernel for kernel in our_kernels() if kernel[0].startswith(ops)]
        measure("correct kernels in which fuzzing found nothing", sound, kernels)
