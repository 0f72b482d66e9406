"""Greedy suppression of overlapping boxes."""

import opcase

opcase.family(__name__, ["nms", "nms_rotated", "poly_nms", "generate_proposals_v2"])
