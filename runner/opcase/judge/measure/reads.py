"""Finding the elements of its inputs on which a reference does not depend.

These are guesses, from one run. An element that only happens not to matter, as a small one in a
maximum does, is among them. Whoever blames a kernel for reading one must ask the reference first.
"""

import numpy as np

from opcase.arrays import neutral
from opcase.arrays.disturbance import Disturbance, Step
from opcase.arrays.dtypes import Array
from opcase.arrays.neutral import Placed
from opcase.judge.measure.oracle import Arrays, Oracle, remembered

# A float32 leaves this many bits of a float64 empty.
_TAG_BITS = 29


@remembered
def unread_elements(oracle: Oracle, names: tuple[str, ...], outputs: tuple[str, ...]) -> Arrays:
    """Masks for those inputs of which these outputs do not depend on every element."""
    is_traced = neutral.is_on_host(oracle.placed_inputs[names[0]])
    masks = (_by_tags if is_traced else _by_gradients)(oracle, names, outputs)
    return {name: mask for name, mask in masks.items() if mask.any()}


def _by_gradients(oracle: Oracle, names: tuple[str, ...], outputs: tuple[str, ...]) -> Arrays:
    gradients = oracle.gradients(names, outputs)
    unused = {n: x == x for n, x in oracle.placed_inputs.items() if gradients and n in names}
    return unused | {name: gradient == 0 for name, gradient in gradients.items()}


class _Tags(Disturbance):
    """Each element has its number in its lowest bits, which it keeps wherever it is moved."""

    def __init__(self, tagged: Array) -> None:
        self._tagged, self.is_read = tagged, np.zeros(tagged.size, bool)

    def operand(self, values: Placed, at: int, step: Step) -> Placed:
        self.note(values)
        return values

    def note(self, values: Placed) -> None:
        if neutral.dtype_name(values) == "float64":
            sizes = np.abs(np.asarray(values)).reshape(-1)
            tags = np.minimum(sizes.view(np.int64) % (1 << _TAG_BITS), self._tagged.size - 1)
            self.is_read[tags[np.abs(self._tagged[tags]) == sizes]] = True


def _by_tags(oracle: Oracle, names: tuple[str, ...], outputs: tuple[str, ...]) -> Arrays:
    """NumPy has no gradients. An element is read if it reaches some arithmetic, or an output."""
    inputs = oracle.copies()
    joined = np.concatenate([inputs[name].reshape(-1) for name in names])
    if joined.dtype != np.float64 or joined.size >> _TAG_BITS:
        return {}
    tags = np.arange(joined.size) * np.isfinite(joined)
    tagged = (joined.view(np.int64) >> _TAG_BITS << _TAG_BITS | tags).view(np.float64)
    ends = np.cumsum([inputs[name].size for name in names])[:-1]

    def by_input(flat: Array) -> Arrays:
        parts = zip(names, np.split(flat, ends), strict=True)
        return {name: part.reshape(inputs[name].shape) for name, part in parts}

    watch = _Tags(tagged)
    results = oracle.run(inputs | by_input(tagged.copy()), disturbance=watch)
    for name in results.keys() & set(outputs):
        watch.note(results[name])
    return by_input(~watch.is_read & np.isfinite(joined)) if results else {}
