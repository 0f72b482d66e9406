import runpy
import subprocess
import sys

import numpy as np


def test_a_sample_of_correct_kernels_passes_and_of_faulty_ones_fails(repo, tmp_path):
    command = [sys.executable, repo / "benchmarks" / "verdicts.py", "--quick"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    totals = [line.split("|") for line in done.stdout.splitlines() if line.startswith("| all ")]
    (tests, false_alarms), (faults, caught) = (map(int, cells[2:4]) for cells in totals)
    assert tests >= 60
    assert false_alarms == 0
    assert caught == faults >= 10


def test_the_rivals_follow_their_own_rules(repo):
    rivals = runpy.run_path(str(repo / "benchmarks" / "verdict_rivals.py"))
    close, diff = rivals["RIVALS"]

    def rejecting(expected, got):
        return rivals["rejecting"]({"y": np.array(expected)}, {"y": np.array(got, np.float32)})

    assert rejecting([0.1, np.nan], [0.1, np.nan]) == set()
    assert rejecting([1.0, 1.0], [1.002, 1.0]) == {close}
    assert rejecting([1e-6, 1e-6], [0, 0]) == {diff}
    assert rejecting([1.0, -np.inf], [9, -np.inf]) == {close}
    assert rejecting([1.0, -np.inf], [1, np.inf]) == {close, diff}
