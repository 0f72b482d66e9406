"""A large tensor is drawn on several cores."""

import opcase
from opcase.case import random_data


def test_its_values_and_the_later_ones_are_those_of_one_core(monkeypatch):
    def drawn():
        rng = opcase.Rng("large")
        return random_data.default_values(rng, "float32", 3_000_001), rng.uniform(0, 1, 4)

    shared = drawn()
    monkeypatch.setattr(random_data, "_BLOCK", 1 << 30)
    assert all((ours == theirs).all() for ours, theirs in zip(shared, drawn(), strict=True))
