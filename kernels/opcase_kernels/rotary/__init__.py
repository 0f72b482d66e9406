"""The rotary position embedding."""

import opcase

opcase.family(__name__, ["rotary_embedding"])
