"""A mixture of experts: choosing each token's experts, and multiplying by their weights."""

import opcase

opcase.family(__name__, ["grouped_matmul"])
opcase.family(__name__, ["moe_route"], backends=[])
