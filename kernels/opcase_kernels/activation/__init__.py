"""Activation functions."""

import opcase

opcase.family(__name__, ["gelu", "silu", "swiglu"])
