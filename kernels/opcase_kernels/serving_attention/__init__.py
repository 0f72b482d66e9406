"""Attention over packed sequences, and over a paged cache."""

import opcase

opcase.family(__name__, ["varlen_attention", "paged_attention"])
