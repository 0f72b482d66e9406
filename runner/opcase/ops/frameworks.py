"""The kinds of array that a kernel can take. A new one is a row here and a Frame in call/."""

from typing import NamedTuple


class Framework(NamedTuple):
    """What the runner must know about an array library, without importing it."""

    # The class that calls its kernels.
    frame: str
    # The package of its arrays. Without one, kernels come from libraries and not from Python.
    package: str = ""
    # Whether a kernel sees the runner's own memory, with its strides and alignment.
    sees_memory: bool = True
    # Whether nothing but the hardware stops a kernel from reading outside a buffer.
    has_raw_pointers: bool = False
    # Whether its kernels run on --device without declaring that.
    follows_device: bool = False
    # How its kernels find the stream to work on; empty if they cannot choose.
    stream: str = ""
    # How its kernels say that they do not follow strides.
    dense_only: str = "declare strides=False"


FRAMEWORKS = {
    "numpy": Framework("opcase.call.frame:Frame", "numpy"),
    "torch": Framework(
        "opcase.call.torch_frame:TorchFrame",
        "torch",
        follows_device=True,
        stream="PyTorch's current stream",
    ),
    "jax": Framework(
        "opcase.call.jax_frame:JaxFrame", "jax", sees_memory=False, follows_device=True
    ),
    "c": Framework(
        "opcase.call.c_frame:CFrame",
        has_raw_pointers=True,
        stream="call->stream",
        dense_only="leave OPCASE_STRIDES out",
    ),
}
