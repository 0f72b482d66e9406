"""Sums, products, extremes, norms and logical reductions, as MLU-OPS' reduce has them."""

import opcase

opcase.family(__name__, ["reduce"])
