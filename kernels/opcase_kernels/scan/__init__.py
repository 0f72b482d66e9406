"""Running totals along one axis."""

import opcase

opcase.family(__name__, ["cumsum", "logcumsumexp"])
