"""Matrix products, plain, batched and broadcast."""

import opcase

opcase.family(__name__, ["matmul"])
