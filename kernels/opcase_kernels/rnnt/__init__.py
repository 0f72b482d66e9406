"""The RNN-T (transducer) loss, on top of mutual information."""

import opcase

opcase.family(__name__, ["rnnt_loss"])
