"""How a case is read where it is silent. All that --compat=mluop changes in that is here."""

from typing import NamedTuple

from opcase.options import Options


class Dialect(NamedTuple):
    """What stands in for the fields that a case leaves out."""

    # The seed of random data that has none. Without it, each tensor has a stream of its own.
    seed: int | None
    # The baseline device. With "CPU", stored outputs are not used.
    baseline: str
    # Whether a case with no op_name takes the name of a folder above it.
    op_from_folder: bool
    # Whether an input may list fewer values than its shape needs. The rest are then zeros.
    takes_short_lists: bool


_OURS = Dialect(seed=None, baseline="", op_from_folder=False, takes_short_lists=False)
_MLUOP = Dialect(seed=23, baseline="CPU", op_from_folder=True, takes_short_lists=True)


def dialect_of(options: Options) -> Dialect:
    return _MLUOP if options.compat else _OURS
