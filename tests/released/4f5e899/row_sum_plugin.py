"""The op and the kernel of a call that opcase.assert_agrees saved.

Sizes that were equal in that call share a symbol. Part those that need not be equal.
"""

import opcase

the_reference = lambda x: x.sum(1)
the_candidate = lambda x: x[:, :8].sum(1)


@opcase.op(
    inputs={'x': 'F[n0, n1]'},
    outputs={'y': 'F[n0]'},
    dtypes={'F': ['float32', 'float16', 'bfloat16']},
    defaults={'n0': 2, 'n1': 9},
    framework='numpy',
)
def row_sum(x):
    return the_reference(x)


@opcase.kernel('row_sum', backend='candidate')
def row_sum_kernel(x):
    return the_candidate(x)
