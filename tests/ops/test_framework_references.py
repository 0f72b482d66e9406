"""References in PyTorch and JAX, and the backward ops that come from them."""

import numpy as np
import pytest

import opcase
from opcase import make_case

torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
jnp = jax.numpy
pytestmark = pytest.mark.extras

SIGNATURE = {
    "inputs": {"x": "F[rows, n]", "weight": "F[n]"},
    "outputs": {"y": "F[rows, n]"},
    "dtypes": {"F": ["float32", "bfloat16", "float64"]},
    "defaults": {"rows": 6, "n": 70},
    "differentiable": ["x", "weight"],
}
each_framework = pytest.mark.parametrize("framework", ["torch", "jax"])


@opcase.op(**SIGNATURE, framework="torch")
def torch_norm(x, weight, *, eps: float = 1e-6):
    wide = x.to(torch.float32)
    return weight * (wide * torch.rsqrt(wide.float().pow(2).mean(-1, True) + eps)).to(x.dtype)


@opcase.op(**SIGNATURE, framework="jax")
def jax_norm(x, weight, *, eps: float = 1e-6):
    wide = x.astype(jnp.float32)
    normal = wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + eps)
    return weight * normal.astype(x.dtype)


@each_framework
def test_the_reference_and_its_gradients_are_float64s_closed_forms(framework):
    case = make_case(f"{framework}_norm_backward", F="float32")
    x, weight, dy = (values.astype(float) for values in case.inputs().values())
    scale = (np.mean(x * x, -1, keepdims=True) + 1e-6) ** -0.5
    dx = scale * dy * weight - x * scale**3 * np.mean(dy * weight * x, -1, keepdims=True)
    np.testing.assert_allclose(case.expected()["dx"], dx, rtol=0, atol=1e-13)
    np.testing.assert_allclose(case.expected()["dweight"], (dy * x * scale).sum(0), 0, 1e-13)
    forward = make_case(f"{framework}_norm", x=x.astype("f"), weight=weight.astype("f"))
    np.testing.assert_allclose(forward.expected()["y"], weight * x * scale, rtol=1e-14)


@each_framework
def test_a_kernel_may_round_each_step_of_the_reference(framework):
    library = {"torch": torch, "jax": jnp}[framework]

    def slope(x):
        return 1 - library.tanh(x) * library.tanh(x)

    signature = {"inputs": {"x": "bfloat16[n]"}, "outputs": {"y": "bfloat16[n]"}}
    opcase.op(**signature, name=f"{framework}_slope", framework=framework)(slope)
    case = make_case(f"{framework}_slope", x=torch.linspace(1, 4, 500).bfloat16())
    assert case.run(slope, framework=framework).rounding == {"y": "stepwise"}
    assert case.run(slope, framework=framework, rounding="once").cause == "values"


PLUGIN = """
    import torch
    import opcase

    @opcase.op(
        inputs={"x": "F[rows, n]", "bias": "F[n]?"},
        outputs={"y": "F[rows, n]"},
        dtypes={"F": ["float32", "bfloat16"]},
        framework="torch",
        differentiable=["x", "bias"],
    )
    def shifted(x, bias, *, gain: float = 2.0):
        return gain * x + (0 if bias is None else bias)

    def function(error):
        class Shifted(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, bias, gain):
                ctx.gain, ctx.has_bias = gain, bias is not None
                return gain * x + (bias if ctx.has_bias else 0)

            @staticmethod
            def backward(ctx, dy):
                dbias = dy.sum(0) if ctx.has_bias else None
                return dy.mul_(ctx.gain * error), dbias, None

        return Shifted

    opcase.kernel("shifted", "right", framework="torch", clobbers=["dy"])(function(1))
    opcase.kernel("shifted", "wrong", framework="torch", clobbers=["dy"])(function(1.02))

    @torch.library.custom_op("test::shifted", mutates_args=())
    def custom(x: torch.Tensor, bias: torch.Tensor | None, gain: float) -> torch.Tensor:
        return gain * x + (0 if bias is None else bias)

    def remember(ctx, inputs, output):
        ctx.has_bias, ctx.gain = inputs[1] is not None, inputs[2]

    def backward(ctx, dy):
        return ctx.gain * dy, dy.sum(0) if ctx.has_bias else None, None

    custom.register_autograd(backward, setup_context=remember)
    opcase.kernel("shifted", "custom", framework="torch")(custom)
"""


def test_one_registration_is_tested_in_both_directions_on_the_forwards_cases(cli, write):
    write("cases/a.prototxt", 'op_name: "shifted" sweep { name: "rows" ints: [1, 5] }')
    run = cli("run", f"--plugin={write('shifted.py', PLUGIN)}")
    assert run.failed == [f"shifted_backward.a_rows_{n}/wrong" for n in (1, 5)], run.out
    assert len(run.passed) == 10


def test_a_custom_vjp_is_tested_through_the_backward_op():
    def kernel(gain):
        scaled = jax.custom_vjp(lambda x: x)
        scaled.defvjp(lambda x: (x, None), lambda _, dy: (gain * dy,))
        return lambda x, weight: scaled(x) * weight / jnp.sqrt(jnp.mean(x * x, -1)[:, None] + 1e-6)

    case = make_case("torch_norm_backward", F="float32")
    assert case.run(kernel(1), framework="jax")
    assert "dx: " in case.run(kernel(1.001), framework="jax").message


@each_framework
def test_a_case_gives_its_inputs_in_a_framework(framework):
    case = make_case("torch_norm", F="bfloat16", rows=2)
    x = case.inputs(framework)["x"]
    assert isinstance(x, {"torch": torch.Tensor, "jax": jax.Array}[framework])
    assert str(x.dtype).endswith("bfloat16")
    assert x.tolist() == case.inputs()["x"].astype(float).tolist()


def test_a_kernel_that_donates_its_input_can_be_timed(cli, write):
    plugin = """
        import jax, opcase
        double = jax.jit(lambda x: x + x, donate_argnums=0)
        signature = {"inputs": {"x": "float32[n]"}, "outputs": {"y": "float32[n]"}}
        opcase.op(name="double", **signature)(lambda x: 2 * x)
        opcase.kernel("double", "donating", framework="jax")(double)
        """
    write("cases/a.prototxt", 'op_name: "double"')
    run = cli("bench", f"--plugin={write('double.py', plugin)}")
    assert (run.code, run.passed) == (0, ["double.a"]), run.out
    assert "donating: median" in run.out


@pytest.mark.parametrize(("library", "setting"), [("cudnn", "ieee"), ("mkldnn", "bf16")])
def test_the_bundled_convolution_survives_fp32_precision(library, setting):
    if not hasattr(torch.backends, "fp32_precision"):
        pytest.skip("this PyTorch has no fp32_precision")
    backend = getattr(torch.backends, library).conv
    before, backend.fp32_precision = backend.fp32_precision, setting
    try:
        assert make_case("convolution_forward").run("torch")
        assert backend.fp32_precision == setting
    finally:
        backend.fp32_precision = before
