"""Random ops: dropout, and sampling a token. They are judged by their distribution."""

import opcase

opcase.family(__name__, ["dropout"])
opcase.family(__name__, ["sample_tokens"], backends=[])
