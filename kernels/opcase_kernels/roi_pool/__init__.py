"""Pooling regions of a map by whole pixels."""

import opcase

opcase.family(
    __name__,
    ["roi_pooling_forward", "roi_pooling_backward", "psroipool_forward", "psroipool_backward"],
)
