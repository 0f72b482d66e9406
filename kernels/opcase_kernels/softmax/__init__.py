"""Softmax and cross-entropy, with their gradients."""

import opcase

opcase.family(__name__, ["softmax", "softmax_backward", "cross_entropy", "cross_entropy_backward"])
