"""The two conv3d sweeps against the counts and names of TOSA's agConv3d."""

import re
from collections import defaultdict

import pytest

ALL = "111 112 121 122 211 212 221 222"
BOTH = ("SAME", "VALID")
# By input and filter: the strides and paddings as written, and the count when corrected.
TABLE = {
    ("1x9x9x9x4", "1x1x1"): (ALL, BOTH, 128),
    ("1x9x9x9x4", "2x3x3"): ("111 112 121 122", BOTH, 96),
    ("1x9x9x9x4", "3x3x3"): (ALL, BOTH, 128),
    ("1x4x8x7x3", "1x1x1"): ("111 112", BOTH, 32),
    ("1x4x8x7x3", "2x3x3"): ("111 112 211 212", BOTH, 48),
    ("1x4x8x7x3", "3x3x3"): ("111 112", ["SAME"], 24),
    ("2x5x6x7x2", "1x1x1"): ("111 112 211 212", BOTH, 64),
    ("2x5x6x7x2", "2x3x3"): ("111 112", BOTH, 48),
    ("2x5x6x7x2", "3x3x3"): ("111 112 211 212", ["SAME"], 64),
}


@pytest.fixture
def suffixes(cli, repo):
    """A file's name suffixes in order, by input and filter."""

    def listed(stem):
        path = repo / "cases" / "convolution_forward" / f"{stem}.prototxt"
        run = cli("run", path, "--gtest_list_tests")
        assert run.code == 0, run.out
        found = defaultdict(list)
        for taps, shape, suffix in re.findall(rf"{stem}_([\dx]+)_([\dx]+)(\w+)/numpy", run.out):
            found[shape, taps].append(suffix)
        return found

    return listed


def test_rules_as_written(suffixes):
    assert suffixes("conv3d_tosa") == {
        row: [f"_st1{abc}1_pad{pad}_dilat11111" for abc in strides.split() for pad in paddings]
        for row, (strides, paddings, _) in TABLE.items()
    }


def test_true_valid_rule_and_dilation(suffixes):
    found = suffixes("conv3d_dilated")
    assert {row: len(set(names)) for row, names in found.items()} == {
        row: count for row, (_, _, count) in TABLE.items()
    }
    undilated = [sum(name.endswith("_dilat11111") for name in found[row]) for row in TABLE]
    assert undilated == [16, 8, 16, 4, 8, 4, 8, 4, 8]
