"""The AdamW optimiser step."""

import opcase

opcase.family(__name__, ["adam_w", "adam_w_light"])
