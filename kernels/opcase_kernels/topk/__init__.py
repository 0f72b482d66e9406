"""Selecting the largest or smallest elements along an axis."""

import opcase

opcase.family(__name__, ["topk"])
