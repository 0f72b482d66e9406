"""The discrete Fourier transform."""

import opcase

opcase.family(__name__, ["fft"])
