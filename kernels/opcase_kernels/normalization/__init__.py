"""Layer and RMS normalisation, with their gradients."""

import opcase

opcase.family(__name__, ["layer_norm", "layer_norm_backward", "rms_norm", "rms_norm_backward"])
opcase.family(__name__, ["add_rms_norm"], backends=[])
