"""Ops that make each element on its own."""

import opcase

opcase.family(__name__, ["abs", "div", "log", "sqrt", "sqrt_backward", "lgamma", "logspace"])
