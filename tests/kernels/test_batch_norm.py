import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import opcase
from opcase_kernels.batch_norm import op
from opcase_kernels.batch_norm.torch_calls import CALLS
from translated_calls import Translated

EPS, MOMENTUM = 0.01, 0.3


def channels_last(tensor):
    return tensor.detach().movedim(1, -1).numpy().copy()


@pytest.fixture
def draw():
    rng = opcase.Rng("batch norm")
    return lambda *shape: torch.tensor(rng.uniform(0.5, 2, shape))


@pytest.fixture
def layer(draw):
    layer = torch.nn.BatchNorm1d(3, EPS, MOMENTUM, dtype=torch.float64)
    for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        tensor.data = draw(3)
    return layer


def test_two_unequal_devices_agree_with_pytorch_on_the_whole_batch(draw, layer):
    running = layer.running_mean.numpy().copy(), layer.running_var.numpy().copy()
    weight, bias = layer.weight.detach().numpy(), layer.bias.detach().numpy()
    x, dy = draw(7, 3, 4).requires_grad_(), draw(7, 3, 4)
    y = layer(x)
    y.backward(dy)

    xs, dys = np.split(channels_last(x), [2]), np.split(channels_last(dy), [2])
    counts = np.array([8, 20])
    local = np.stack([op.sync_batchnorm_stats(part, eps=EPS) for part in xs], axis=1)
    *running, mean, invstd = op.sync_batchnorm_gather_stats_with_counts(
        None, *local, *running, counts, eps=EPS, momentum=MOMENTUM
    )
    assert_allclose(running, [layer.running_mean, layer.running_var], rtol=1e-12)
    assert_allclose(
        op.sync_batchnorm_elemt(channels_last(x), mean, invstd, weight, bias), channels_last(y)
    )

    sum_dy, sum_dy_xmu, dweight, dbias = sum(
        np.stack(op.sync_batchnorm_backward_reduce(grad, part.copy(), mean, invstd, weight))
        for grad, part in zip(dys, xs, strict=True)
    )
    assert_allclose([dweight, dbias], [layer.weight.grad, layer.bias.grad], rtol=1e-12)
    second, dx = (dys[1], xs[1], mean, invstd, weight), channels_last(x.grad)[2:]
    assert_allclose(op.sync_batchnorm_backward_elemt_v2(*second, sum_dy, sum_dy_xmu, counts), dx)
    assert_allclose(op.sync_batch_norm_backward_elemt(*second, sum_dy / 28, sum_dy_xmu / 28), dx)


def test_a_translated_training_step_gives_pytorchs_results(draw, layer):
    x, dy = draw(5, 3, 4).requires_grad_(), draw(5, 3, 4)
    with Translated(CALLS) as seen:
        y = layer(x)
        y.backward(dy)
    stats, elemt, reduce, backward = seen.calls
    assert (stats.op, stats.params) == ("sync_batchnorm_stats", {"eps": EPS})
    assert_allclose(op.sync_batchnorm_elemt(**elemt.inputs), channels_last(y))
    assert_allclose(op.sync_batchnorm_backward_reduce(**reduce.inputs)[2], layer.weight.grad)
    assert_allclose(op.sync_batchnorm_backward_elemt_v2(**backward.inputs), channels_last(x.grad))


def test_translated_inference_uses_the_running_statistics(draw, layer):
    x = draw(5, 3, 4)
    with Translated(CALLS) as seen:
        y = layer.eval()(x)
    (elemt,) = seen.calls
    assert_allclose(op.sync_batchnorm_elemt(**elemt.inputs), channels_last(y))


@pytest.mark.parametrize("name", sorted(CALLS))
def test_translators_take_the_arguments_of_pytorchs_schema(draw, name):
    """Most of these calls have no CPU kernel, so they cannot be made."""
    shapes = {"input": (2, 3, 4), "grad_out": (2, 3, 4)}
    plain = {"float": 0.1, "bool": True, "List[bool]": [True] * 3}
    arguments = [
        plain.get(str(argument.type)) or draw(*shapes.get(argument.name, (3,)))
        for argument in getattr(torch.ops.aten, name).default._schema.arguments
    ]
    seen = Translated(CALLS)
    CALLS[name](seen.record, *arguments)
    assert seen.calls
    for call in seen.calls:
        for tensor, array in call.inputs.items():
            assert (array.shape == (2, 4, 3)) == (tensor in ("x", "dy"))
