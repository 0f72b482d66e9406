"""Count the subtle faults of tests/zoo/subtle that the bundled cases catch, in each dtype alone.

Prints one Markdown table, and the misses. Exits with 1 if a sound kernel fails, if under 90% are
caught in some dtype, or if rounding="once" misses a fault.
"""

import argparse
import runpy
import sys
from collections import Counter
from pathlib import Path

from verdict_rivals import rejecting

import opcase

ROOT = Path(__file__).resolve().parent.parent
TARGET = 0.9
JUDGES = ("opcase", "once", "assert_close")


def cases_by_dtype(op):
    found = {}
    for case in opcase.load(ROOT / "cases" / op):
        if not case.expects_refusal:
            found.setdefault(next(iter(case.spec.values())).dtype, []).append(case)
    return found


def first_failure(cases, backend):
    return next((case for case in cases if case.run(backend).status == "failed"), None)


def assert_close_rejects(case, backend):
    try:
        return "assert_close" in rejecting(case.expected(), case.call(backend))
    except opcase.NotSupported:
        return False


def catchers(cases, backend):
    """assert_close's catch counts only on a case where it passes the sound kernel."""
    rejected = (case for case in cases if assert_close_rejects(case, backend))
    return {
        "opcase": first_failure(cases, backend),
        "once": first_failure(cases, f"{backend}_once"),
        "assert_close": any(not assert_close_rejects(case, "subtle_sound") for case in rejected),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("ops", nargs="*", help="by default, all")
    args = parser.parse_args()
    plugin = runpy.run_path(str(ROOT / "tests" / "zoo" / "subtle" / "plugin.py"))
    dtypes, planted = plugin["DTYPES"], plugin["PLANTED"]
    cases = {op: cases_by_dtype(op) for op in args.ops or {op for _, op, _ in planted}}
    counts, alarms = Counter(), 0
    for by_dtype in cases.values():
        for dtype in dtypes:
            if case := first_failure(by_dtype[dtype], "subtle_sound_once"):
                alarms += 1
                print(f"false alarm: {case.name}", file=sys.stderr)
    for dtype, op, backend in planted:
        if op not in cases:
            continue
        for judge, caught in {"of": True, **catchers(cases[op][dtype], backend)}.items():
            counts.update({(row, dtype, judge): bool(caught) for row in (backend, "all")})
            if not caught and judge != "assert_close":
                print(f"missed by {judge}: {backend} in {dtype} {op}", file=sys.stderr)

    print(f"Each cell has the catches by {' / '.join(JUDGES)}.\n")
    print(f"| Fault | {' | '.join(dtypes)} |\n|---|{'--:|' * len(dtypes)}")
    for row in [*dict.fromkeys(backend for _, _, backend in planted), "all"]:
        cells = (
            " / ".join(str(counts[row, dtype, judge]) for judge in JUDGES)
            + f" of {counts[row, dtype, 'of']}"
            for dtype in dtypes
        )
        print(f"| {row.removeprefix('subtle_').replace('_', ' ')} | {' | '.join(cells)} |")
    totals = [[counts["all", dtype, judge] for judge in ("of", *JUDGES[:2])] for dtype in dtypes]
    return int(alarms or any(caught < TARGET * of or once < of for of, caught, once in totals))


if __name__ == "__main__":
    sys.exit(main())
