"""Scaled dot-product attention, its gradient, and its form with a sliding window."""

import opcase

opcase.family(__name__, ["attention", "attention_backward"])
opcase.family(__name__, ["windowed_attention"], backends=[])
