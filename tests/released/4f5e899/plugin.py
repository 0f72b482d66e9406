import numpy as np

import opcase


@opcase.kernel("sqrt", "wrong")
def sqrt(x):
    return np.sqrt(x) + (x.size == 33)
