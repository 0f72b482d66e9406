"""mluop_gtest's flags and variables."""

import argparse
import os
import sys
from dataclasses import replace

from opcase.case.discovery import case_files, upstream_folder
from opcase.errors import UsageError
from opcase.files import read_lines
from opcase.options import Options

_VENDOR = "only makes sense on the vendor's hardware"
_IDLE = {
    **dict.fromkeys(
        (
            *("--mlu_only", "--zero_input", "--get_vmpeak", "--random_mlu_address"),
            *("--monitor_mlu_hardware", "--use_default_queue", "--exclusive", "--enable_cnpapi"),
            *("--internal_perf", "--compatible_test", "--test_llc", "--test_algo"),
            *("--auto_tuning", "--half2float_algo"),
        ),
        _VENDOR,
    ),
    "--unaligned_mlu_address_random": f"{_VENDOR}; a rerun misaligns every buffer",
    "--unaligned_mlu_address_set": f"{_VENDOR}; a rerun misaligns every buffer",
    "--enable_const_dram": f"{_VENDOR}; inputs are always checked after a call",
    "--loose_check_nan_inf": "would let a NaN pass for a finite value",
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("mluop_gtest's flags")
    group.add_argument("--case_path", metavar="FILE", help="one case")
    group.add_argument("--cases_list", metavar="FILE", help="a file with one case's path a line")
    group.add_argument("--cases_dir", metavar="DIR", help="a folder of cases")
    group.add_argument("--thread", dest="jobs", metavar="N", help="the same as -j")
    group.add_argument(
        "--rand_n", type=int, default=0, metavar="K", help="K random files of each op"
    )
    group.add_argument(
        "--perf_repeat",
        type=int,
        default=0,
        metavar="K",
        help="time K more calls, if K is 2 or more",
    )


def without_idle_flags(arguments: list[str]) -> list[str]:
    kept = []
    for argument in arguments:
        flag = argument.partition("=")[0]
        if flag in _IDLE:
            print(f"opcase: {flag} is ignored: it {_IDLE[flag]}", file=sys.stderr)
        else:
            kept.append(argument)
    return kept


def named_files(flags: argparse.Namespace) -> list[str] | None:
    """None if no flag names any. As upstream, only the first of the three counts."""
    if flags.case_path:
        return case_files([flags.case_path])
    if flags.cases_list:
        listed = read_lines(flags.cases_list, "case list")
        try:
            return case_files([p if os.path.exists(p) else p.replace("\\", "/") for p in listed])
        except UsageError as error:
            raise UsageError(f"in the case list {flags.cases_list}: {error}") from None
    return upstream_folder(flags.cases_dir) if flags.cases_dir else None


def with_variables(options: Options, flags: argparse.Namespace) -> Options:
    def is_on(name: str) -> bool:
        return os.environ.get(f"MLUOP_GTEST_{name}", "").upper() in ("ON", "1")

    return replace(
        options,
        dump_text=is_on("DUMP_DATA"),
        all_criteria=is_on("ALL_CRITERION"),
        perf_repeat=flags.perf_repeat,
    )
