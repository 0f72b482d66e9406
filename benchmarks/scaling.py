"""How the cost of a run grows with the variants in a file, and with failing files of one name.

python benchmarks/scaling.py [variants files]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from runner_speed import OPCASE, best_of, peak_memory, row

# Ten times the work may take this many times the time.
MOST_RATIO = 12
MOST_MEGABYTES = 200
WRONG_KERNEL = 'import opcase\nopcase.kernel("abs", "wrong")(lambda x: x + 1)\n'


def printing(words, text, count, status):
    """A command that must end with `status`, having printed `text` at least `count` times."""

    def run():
        done = subprocess.run(words, capture_output=True, text=True)
        assert done.returncode == status and done.stdout.count(text) >= count, done.stdout[-2000:]

    return run


def tenfold(work, count, words_for, text, status=0, rounds=2):
    commands = (printing(words_for(size), text, size, status) for size in (count, count // 10))
    many, few = best_of(rounds, *commands)
    row(work, many, f"{count // 10:,}", few, MOST_RATIO)


def file_of_variants(count):
    path = Path(f"variants_{count}.prototxt")
    variants = (
        f'variant {{ name: "v{number}" size {{ name: "dims" ints: {number % 97 + 1} }} }}\n'
        for number in range(count)
    )
    path.write_text('op_name: "abs"\n' + "".join(variants))
    return path


def folder_of_namesakes(count):
    folder = Path(f"namesakes_{count}")
    for number in range(count):
        (folder / str(number)).mkdir(parents=True, exist_ok=True)
        (folder / str(number) / "case_0.prototxt").write_text(
            'op_name: "abs" evaluation_criterion: DIFF1 evaluation_threshold: 0.003'
        )
    return folder


def variants():
    def run(count):
        return [OPCASE, "run", file_of_variants(count)]

    def listing(count):
        return [*run(count), "--gtest_list_tests"]

    memory = peak_memory(*listing(5000))
    row("List 5,000 variants, in all processes", memory, "the limit", MOST_MEGABYTES, 1, "MB")
    tenfold("List 5,000 variants of one file", 5000, listing, "/numpy")
    # Start-up is most of the smaller run above, and would hide a slow growth.
    tenfold("List 50,000", 50_000, listing, "/numpy", rounds=1)
    tenfold("Run 5,000", 5000, run, "[       OK ]", rounds=1)


def files():
    Path("wrong.py").write_text(WRONG_KERNEL)

    def run(count):
        return [OPCASE, "run", folder_of_namesakes(count), "--plugin=wrong.py"]

    def as_upstream(count):
        return [*run(count), "--compat=mluop"]

    def under_pytest(count):
        # For each failure that it prints in full, pytest itself searches all of its reports.
        flags = ["--opcase-plugin=wrong.py", "--tb=no"]
        return [sys.executable, "-m", "pytest", folder_of_namesakes(count), *flags]

    for work, words_for in (
        ("Fail 4,000 files called case_0.prototxt", run),
        ("The same with `--compat=mluop`", as_upstream),
        ("The same under `pytest --tb=no`", under_pytest),
    ):
        tenfold(work, 4000, words_for, "FAILED ", status=1, rounds=1)


if __name__ == "__main__":
    groups = {"variants": variants, "files": files}
    print("| Work | opcase | Peer | Ratio | Target ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name in sys.argv[1:] or groups:
            groups[name]()
