"""Whether assert_agrees finds a reported fault from its author's ordinary example alone.

    python benchmarks/one_example.py [NAME...]

Each file under benchmarks/reports is a model-written re-creation of a public report. It has a wrong
kernel, its right twin, an example on which both are right, and a trigger that shows the fault.
Those of any_trigger were taken as they came. Those of same_shapes need no other shape or dtype.
The kernels of right_kernels.py count the false alarms that the same search raises.
"""

import itertools
import runpy
import sys
import warnings
from functools import partial
from pathlib import Path

from right_kernels import PAIRS

import opcase

REPORTS = Path(__file__).with_name("reports")
WAYS = {"default": {}, "thorough": {"thorough": True}}


def objection(candidate, reference, inputs, way):
    """The line that says what failed, or ""."""
    try:
        opcase.assert_agrees(candidate, reference, *inputs, **WAYS[way])
    except AssertionError as error:
        return str(error).splitlines()[1]
    return ""


def from_report(path, twin):
    """The file is loaded anew, to reset its kernels."""
    report = runpy.run_path(str(path))
    return report[twin], report["reference"], report["example"]()


def main(names):
    warnings.simplefilter("ignore")
    sets = {
        f"{twin} kernels of {folder}": {
            path.stem: partial(from_report, path, twin)
            for path in sorted((REPORTS / folder).glob("*.py"))
        }
        for folder in ("any_trigger", "same_shapes")
        for twin in ("wrong", "right")
    }
    for (title, pairs), way in itertools.product((sets | {"right kernels": PAIRS}).items(), WAYS):
        said = {n: objection(*make(), way) for n, make in pairs.items() if not names or n in names}
        print(f"{way}: {sum(map(bool, said.values()))} of {len(said)} {title} fail", flush=True)
        for name in filter(said.get, said):
            print(f"  {name}: {said[name]}")


if __name__ == "__main__":
    main(sys.argv[1:])
