import pytest

from opcase.arrays.dtypes import TO_SCHEMA
from toy import EVERY_DTYPE

pytestmark = pytest.mark.extras

STRIDED = (
    'op_name: "affine" input { id: "x" dtype: DTYPE_BFLOAT16 '
    "shape { dims: [2, 3] dim_stride: [1, 4] } }"
)


def identity_case(dtype, dims):
    return (
        f'op_name: "identity" input {{ id: "x" dtype: {TO_SCHEMA[dtype]} '
        f"shape {{ dims: {dims} }} }}"
    )


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dims", [[], [0, 2], [3, 4]])
def test_torch_gets_every_dtype(judge, dims):
    for dtype in EVERY_DTYPE:

        def kernel(x, dtype=dtype):
            assert str(x.dtype) == f"torch.{dtype}"
            return x.clone()

        verdict = judge(identity_case(dtype, dims), kernel, framework="torch")
        assert verdict, verdict.message


def test_torch_gets_the_cases_strides_and_every_memory_check(judge):
    import torch

    strides = []

    def right(x, bias, out):
        strides.append(x.stride())
        torch.mul(x, 2, out=out[0])

    def overruns(x, bias, out):
        out[0].as_strided((out[0].numel() + 1,), (1,)).zero_()

    assert judge(STRIDED, right, framework="torch")
    assert strides[0] == (1, 4)
    for kernel, words in (
        (overruns, "overrun by 2 bytes"),
        (lambda x, bias: x.mul_(2).clone(), "the input x was modified"),
        (lambda x, bias, out: None, "never written"),
        (lambda x, bias: 2 * x.float(), "has dtype float32"),
        (lambda x, bias: (2 * x).float().numpy(), "not a torch array"),
        (lambda x, bias: x.to("meta"), "y is on the device meta, but must be on cpu"),
    ):
        assert words in judge(STRIDED, kernel, framework="torch").message
    aliased = judge(identity_case("float32", [3]), lambda x: x.view(3), framework="torch")
    assert aliased.warnings == ("the returned y aliases the input x",)


def test_jax_gets_its_own_arrays_without_narrowing(cli, write, toy_plugin):
    plugin = write(
        "kernel.py",
        """
        import jax, opcase

        @opcase.kernel("identity", "jax", framework="jax")
        def kernel(x, *, spec):
            assert isinstance(x, jax.Array) and x.dtype.name == spec["x"].dtype
            return x * 1
        """,
    )
    for dtype in ("bfloat16", "float32", "float64", "int64"):
        write(f"cases/{dtype}.prototxt", identity_case(dtype, [3, 4]))
    run = cli("run", toy_plugin, "--plugin", plugin, "--backend=jax")
    assert (run.failures, len(run.passed)) == ({}, 4)


def test_an_absent_device_is_misuse(cli):
    run = cli("run", "--backend=torch", "--device=cuda:99")
    assert run.code == 2 and "--device cuda:99 is not available" in run.out


def test_a_missing_extra_is_misuse(cli, write, tmp_path):
    write("site/torch.py", "raise ModuleNotFoundError(name='torch')")
    run = cli("run", "--backend=torch", env={"PYTHONPATH": str(tmp_path / "site")})
    assert (run.code, run.out) == (
        2,
        "opcase: error: the backend torch needs the package torch, which is not installed\n",
    )
