"""What the translators record, run through the references, is what PyTorch and ONNX compute."""

import numpy as np
import pytest

import opcase
from opcase import TensorSpec
from opcase_kernels.convolution import onnx_nodes, op

OUTPUTS = {
    "convolution_forward": "y",
    "convolution_backward_data": "dx",
    "convolution_backward_filter": "dw",
}


class Replay:
    """A `record` that keeps each call's layouts, and its reference's result in logical order."""

    def __init__(self):
        self.ops, self.layouts, self.results, self.stored = [], [], [], []

    def __call__(self, name, inputs, params, layouts, outputs=None):
        arrays = {key: np.asarray(value) for key, value in inputs.items()}
        spec = {
            key: TensorSpec(array.shape, array.dtype.name, layouts.get(key, "ARRAY"))
            for key, array in arrays.items()
        }
        output = OUTPUTS[name]
        if output != "y":
            spec[output] = TensorSpec(
                tuple(outputs[output].shape), spec["dy"].dtype, layouts[output]
            )
        opcase.validate(name, spec, **params)
        logical = [spec[key].to_logical(array) for key, array in arrays.items()]
        keywords = {key: value for key, value in params.items() if key != "dimnb"}
        keywords |= {} if output == "y" else {"spec": spec}
        self.results.append(getattr(op, name)(*[*logical, None][:3], **keywords))
        self.ops.append(name.removeprefix("convolution_"))
        self.layouts.append(layouts)
        self.stored += (outputs or {}).values()


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def traced(torch, layer, x):
    """Runs a layer forward and backward. Returns the replay, and PyTorch's y, dx and dw."""
    from torch.utils._python_dispatch import TorchDispatchMode

    from opcase_kernels.convolution.torch_calls import CALLS

    replay = Replay()

    class Tracer(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if translate := CALLS.get(function.overloadpacket.__name__):
                translate(replay, *(a.detach() if torch.is_tensor(a) else a for a in args))
            return function(*args, **(kwargs or {}))

    with Tracer():
        y = layer(x)
        y.backward(torch.rand_like(y))
    return replay, (y.detach(), x.grad, layer.weight.grad)


PLAIN = ["forward", "backward_data", "backward_filter"]
TRANSPOSED = ["backward_data", "forward", "backward_filter"]


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("kind", "size", "options", "ops"),
    [
        ("Conv1d", (9,), {"stride": 2, "padding": 1}, PLAIN),
        ("Conv2d", (7, 8), {"stride": (2, 1), "padding": (1, 2), "groups": 2}, PLAIN),
        ("Conv2d", (7, 8), {"dilation": 2, "padding": "same", "bias": False}, PLAIN),
        ("Conv3d", (4, 5, 6), {"stride": (1, 2, 3), "padding": (0, 1, 2)}, PLAIN),
        ("ConvTranspose1d", (5,), {"stride": 2, "bias": False}, TRANSPOSED),
        (
            "ConvTranspose2d",
            (4, 5),
            {"stride": (3, 2), "padding": 1, "output_padding": (2, 0), "groups": 2, "bias": False},
            TRANSPOSED,
        ),
    ],
)
def test_torch_calls(torch, kind, size, options, ops, channels_last):
    layer = getattr(torch.nn, kind)(4, 6, 3, dtype=torch.float64, **options)
    x = torch.rand(2, 4, *size, dtype=torch.float64)
    layout = "NCDHW" if len(size) == 3 else "NCHW"
    if channels_last and len(size) > 1:
        memory_format = torch.channels_last if len(size) == 2 else torch.channels_last_3d
        layer, x = layer.to(memory_format=memory_format), x.to(memory_format=memory_format)
        layout = f"N{layout[2:]}C"
    replay, expected = traced(torch, layer, x.requires_grad_())
    assert replay.ops == ops
    assert set(replay.layouts[0].values()) == {layout} == {replay.layouts[2]["dw"]}
    for ours, theirs in zip(replay.results, expected, strict=True):
        ours = ours[:, :, 0] if len(size) == 1 else ours
        assert (ours.shape, ours.dtype) == (theirs.numpy().shape, theirs.numpy().dtype)
        np.testing.assert_allclose(ours, theirs.numpy(), rtol=0, atol=1e-12)


def test_only_the_gradients_that_torch_computes_are_recorded(torch):
    replay, _ = traced(torch, torch.nn.Conv2d(1, 2, 3), torch.rand(1, 1, 4, 4))
    assert replay.ops == ["forward", "backward_filter"]


def test_output_padding_of_a_whole_stride_is_left_out(torch):
    layer = torch.nn.ConvTranspose2d(1, 1, 2, dilation=2, output_padding=1)
    assert traced(torch, layer, torch.rand(1, 1, 3, 3))[0].ops == []


@pytest.mark.parametrize("data", [False, True])
def test_a_captured_network_replays(torch, tmp_path, data):
    nn = torch.nn
    network = nn.Sequential(
        nn.Conv2d(3, 8, (2, 3), padding=1), nn.Conv2d(8, 4, 4, stride=2, groups=2)
    )
    with opcase.capture(tmp_path, data=data):
        for memory_format in (torch.contiguous_format, torch.channels_last):
            x = torch.rand(2, 3, 9, 8).to(memory_format=memory_format)
            y = network.to(memory_format=memory_format)(x)
            y.backward(torch.rand_like(y))
    cases = opcase.load(*tmp_path.glob("convolution_*"))
    assert [sum(case.op == name for case in cases) for name in OUTPUTS] == [4, 2, 4]
    assert all(case.run(backend) for case in cases for backend in ("numpy", "torch"))


@pytest.mark.parametrize(
    ("kind", "size", "attributes"),
    [
        ("Conv", (7,), {"pads": [2, 0], "strides": [2]}),
        ("Conv", (7, 6), {"pads": [0, 1, 2, 3], "dilations": [2, 1]}),
        ("Conv", (7, 6), {"auto_pad": "SAME_LOWER", "strides": [1, 2]}),
        ("Conv", (7, 6), {"auto_pad": "SAME_UPPER", "strides": [1, 2]}),
        ("Conv", (4, 5, 6), {"strides": [1, 2, 1]}),
        ("ConvTranspose", (4,), {"strides": [2]}),
        ("ConvTranspose", (4, 3), {"strides": [3, 2], "pads": [1, 0, 0, 2]}),
        ("ConvTranspose", (4, 3), {"strides": [3, 2], "output_padding": [2, 1]}),
        ("ConvTranspose", (4, 3), {"strides": [2, 2], "auto_pad": "SAME_LOWER"}),
        ("ConvTranspose", (4, 3), {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
    ],
)
def test_onnx_nodes(kind, size, attributes):
    onnx = pytest.importorskip("onnx")
    from onnx.reference import ReferenceEvaluator

    rng = np.random.default_rng(0)
    x, w = rng.random((2, 2, *size)), rng.random((2, 2, *(3,) * len(size)))
    node = onnx.helper.make_node(kind, ["x", "w"], ["y"], **attributes)
    outputs = ReferenceEvaluator(node).run(None, {"x": x, "w": w})
    replay = Replay()
    onnx_nodes.NODES[kind](replay, [x, w], outputs, attributes)
    assert (replay.results[0].shape, replay.results[0].dtype) == (
        replay.stored[0].shape,
        replay.stored[0].dtype,
    )
    np.testing.assert_allclose(replay.results[0], replay.stored[0], rtol=1e-12)


def test_onnx_transposed_bias_is_left_out_with_a_reason():
    image = np.ones((1, 1, 1, 1))
    with pytest.raises(opcase.NotSupported, match="bias"):
        onnx_nodes.conv_transpose(Replay(), [image, image, np.ones(1)], [image], {})
