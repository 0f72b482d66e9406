"""k2's mutual information recursion: the sum over all monotone paths through a lattice."""

import opcase

opcase.family(__name__, ["mutual_information_forward", "mutual_information_backward"])
