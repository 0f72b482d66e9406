"""Matrix products of quantised operands: both with scales, or int4 weights alone."""

import opcase

opcase.family(__name__, ["scaled_matmul"])
opcase.family(__name__, ["int4_matmul"], backends=[])
