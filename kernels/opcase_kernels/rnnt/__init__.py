"""The RNN-T (transducer) loss and its gradient, on top of mutual information."""

import opcase

opcase.family(__name__, ["rnnt_loss"])
opcase.family(__name__, ["rnnt_loss_backward"], backends=[])
