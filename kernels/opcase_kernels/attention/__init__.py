"""Scaled dot-product attention and its gradient."""

import opcase

opcase.family(__name__, ["attention", "attention_backward"])
