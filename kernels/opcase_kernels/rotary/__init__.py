"""The rotary position embedding and its gradient."""

import opcase

opcase.family(__name__, ["rotary_embedding"])
opcase.family(__name__, ["rotary_embedding_backward"], backends=[])
