"""C kernels with the bugs that only compiled code has. They are in compiled.c."""

from pathlib import Path

import opcase

opcase.load_library(Path(__file__).with_suffix(".c"))

# An aligned load from a misaligned address faults on x86, and not on ARM.
EXPECTED = {
    "c_reads_past_the_end": ("mutual_information_forward", "crash", "end at a protected page"),
    "c_reads_before_the_start": ("mutual_information_forward", "crash", "start at a protected"),
    "c_writes_past_the_end": ("mutual_information_forward", "memory", "ans was overrun"),
    "c_overruns_the_workspace": ("mutual_information_forward", "memory", "workspace was overrun"),
    "c_needs_a_zeroed_workspace": ("mutual_information_forward", "values", "nan"),
    "c_int64_as_int32": ("mutual_information_forward", "refused", "opt_boundary int64"),
    "c_needs_a_boundary": ("mutual_information_forward", "crash", "SIGSEGV"),
    "c_aligned_load": ("mutual_information_forward", "crash", "misaligned"),
    "c_ignores_a_stride": ("mutual_information_forward", "values", "strided"),
}
