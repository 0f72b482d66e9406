"""A reference in float64 is still the same function, and TF32 is allowed only where it is given."""

import numpy as np
import pytest

import opcase

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.extras


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_only_first_agrees(right, wrong, reference, *inputs):
    opcase.assert_agrees(right, reference, *inputs)
    with pytest.raises(AssertionError) as caught:
        opcase.assert_agrees(wrong, reference, *inputs)
    assert caught.value.cause == "values"
    return str(caught.value)


def norm(eps):
    def function(x):
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)

    return function


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_default_eps_of_rms_norm_stays(dtype):
    x = (randn(8, 32) * 1e-3).to(dtype)
    reference = torch.nn.RMSNorm(32, elementwise_affine=False)
    assert_only_first_agrees(norm(2.0**-23), norm(0), reference, x)


def test_each_use_of_finfo_keeps_its_own_dtype():
    def reference(x):
        return norm(torch.finfo(x.dtype).eps)(x), norm(8 * torch.finfo(x.float().dtype).eps)(x / 64)

    def given(first, second):
        return lambda x: (norm(first)(x), norm(second)(x / 64))

    x, finfo = (randn(8, 32) / 16).bfloat16(), torch.finfo
    assert_only_first_agrees(given(2.0**-7, 2.0**-20), given(0, 2.0**-20), reference, x)
    assert_only_first_agrees(given(2.0**-7, 2.0**-20), given(2.0**-7, 0), reference, x)
    assert torch.finfo is finfo


@pytest.mark.parametrize("name", ["numpy", "jax.numpy"])
def test_a_floor_from_the_dtype_stays_in_other_libraries(name):
    xp = pytest.importorskip(name)

    def log(floor):
        return lambda x: xp.log(xp.maximum(x, floor))

    def reference(x):
        return log(xp.finfo(x.dtype).tiny)(x)

    x = xp.asarray(np.float32([0, 0.5, 3, 0]))
    assert_only_first_agrees(log(2.0**-126), log(1e-30), reference, x)


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16])
def test_a_cast_to_a_narrower_type_than_the_inputs_stays(narrow):
    def split(x):
        return x.to(narrow), (x - x.to(narrow).float()).to(narrow)

    def no_remainder(x):
        return x.to(narrow), torch.zeros_like(x, dtype=narrow)

    assert_only_first_agrees(split, no_remainder, split, randn(8, 32))


def test_such_a_cast_stays_in_jax():
    jnp = pytest.importorskip("jax.numpy")

    def split(x):
        return (x - x.astype(jnp.bfloat16).astype(x.dtype)).astype(jnp.bfloat16)

    x = jnp.asarray(randn(8, 32).numpy())
    assert_only_first_agrees(split, lambda x: jnp.zeros(x.shape, jnp.bfloat16), split, x)


@pytest.mark.parametrize("scales", [((), ()), ((16, 1), (1, 16))])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_scaled_mm_is_a_reference(scales, dtype):
    def reference(a, b, s, t):
        return torch._scaled_mm(a, b.t(), s, t, out_dtype=dtype)

    def kernel(a, b, s, t):
        return (a.float() @ b.float().T * s * t).to(dtype)

    a, b = (randn(16, 32, seed=seed).to(torch.float8_e4m3fn) for seed in (0, 1))
    s, t = (randn(*shape, seed=seed).abs() + 0.1 for seed, shape in enumerate(scales))
    assert_only_first_agrees(kernel, lambda a, b, s, t: kernel(a, b, s, 1), reference, a, b, s, t)


@pytest.mark.parametrize(
    ("a", "b"), [((32, 16), (2, 16, 8)), ((2, 8, 16), (16, 32)), ((8, 32), (32, 16))]
)
def test_grouped_mm_is_a_reference(a, b):
    def reference(a, b, ends):
        return torch._grouped_mm(a, b, ends)

    def kernel(a, b, ends):
        return reference(a.contiguous(), b.contiguous(), ends.contiguous()).contiguous()

    def wrong(a, b, ends):
        return kernel(a, b, ends.new_tensor([16, 32]))

    ends = torch.tensor([8, 32], dtype=torch.int32)
    inputs = randn(*a).bfloat16(), randn(*b, seed=1).bfloat16(), ends
    assert_only_first_agrees(kernel, wrong, reference, *inputs)


@pytest.mark.filterwarnings("ignore:the reference loses precision")
def test_an_op_that_has_only_float32_is_a_reference():
    @torch.library.custom_op("opcase_tests::only_float32", mutates_args=())
    def only_float32(x: torch.Tensor) -> torch.Tensor:
        if x.dtype != torch.float32:
            raise RuntimeError("expected float32")
        return x.softmax(-1)

    def reference(x):
        return only_float32(2 * x)

    x = randn(8, 32)
    assert_only_first_agrees(lambda x: (2 * x).softmax(-1), lambda x: x.softmax(-1), reference, x)


def in_tf32(x):
    return (x.contiguous().view(torch.int32) & ~0x1FFF).view(torch.float32)


def product_in_tf32(a, b):
    return in_tf32(a) @ in_tf32(b)


@pytest.fixture
def asked_for_tf32():
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision(before)


@pytest.mark.parametrize(
    "narrowed", [in_tf32, lambda x: x.half().float(), lambda x: x.bfloat16().float()]
)
def test_fewer_bits_inside_a_float32_product_are_named(narrowed):
    inputs = randn(32, 256), randn(256, 32, seed=1)
    message = assert_only_first_agrees(
        torch.mm, lambda a, b: narrowed(a) @ narrowed(b), torch.mm, *inputs
    )
    assert "TF32 or float16 accuracy" in message or "bfloat16 accuracy" in message


def test_a_setting_that_the_processor_ignores_allows_nothing(asked_for_tf32, monkeypatch):
    monkeypatch.setattr("opcase.arrays.adapters.torch_precision._loses_bits", lambda *a: False)
    inputs = randn(32, 256), randn(256, 32, seed=1)
    assert_only_first_agrees(
        lambda a, b: (a.double() @ b.double()).float(), product_in_tf32, torch.mm, *inputs
    )


def test_tf32_passes_where_the_settings_give_it_to_the_reference(asked_for_tf32, monkeypatch):
    """The stand-in says that this processor has TF32, as a GPU does."""
    monkeypatch.setattr("opcase.arrays.adapters.torch_precision._loses_bits", lambda *a: True)
    a, b, seen = randn(32, 256), randn(256, 32, seed=1), set()

    def reference(a, b):
        if a.dtype == torch.float32:
            seen.add(torch.backends.mkldnn.matmul.fp32_precision)
        return a @ b

    with pytest.warns(UserWarning, match="has the accuracy of TF32"):
        assert_only_first_agrees(product_in_tf32, lambda a, b: a @ b * 1.003, reference, a, b)
    assert seen == {"ieee"} and torch.backends.mkldnn.matmul.fp32_precision == "tf32"
    assert_only_first_agrees(torch.exp, lambda x: in_tf32(x.exp()), torch.exp, a)


def test_a_reference_may_store_codes_in_an_8_bit_cache():
    def store(new, cache, slots, scale=4):
        cache[slots] = (new.float() * scale).to(torch.float8_e4m3fn)

    generator = torch.Generator().manual_seed(0)
    new, cache = (torch.randn(rows, 16, generator=generator) / 64 for rows in (3, 9))
    inputs = new, cache.to(torch.float8_e4m3fn), torch.tensor([7, 1, 4])
    options = {"unsupported": ["large-values"]}
    opcase.assert_agrees(lambda *x: store(*x), lambda *x: store(*x), *inputs, **options)
    with pytest.raises(AssertionError, match="elements are wrong"):
        opcase.assert_agrees(lambda *x: store(*x, 5), lambda *x: store(*x), *inputs, **options)


def test_a_complement_that_is_written_out():
    def reference(mean, x):
        return 0.999 * mean + 0.001 * x

    def by_floats(mean, x):
        beta = torch.tensor(0.999)
        return beta * mean + (1 - beta) * x

    x = torch.randn(300, generator=torch.Generator().manual_seed(0))
    opcase.assert_agrees(by_floats, reference, torch.zeros(300), x)

    def with_rate(mean, x, rate=0.001):
        return (0.999 * mean + x / 3) * rate

    with pytest.raises(AssertionError, match="elements are wrong"):
        opcase.assert_agrees(
            lambda *x: with_rate(*x, 0.00100003), lambda *x: with_rate(*x), x, x + 1
        )


def test_a_cast_that_only_other_values_reach_is_widened_too():
    def reference(x):
        return x * 3 if x.abs().max() < 100 else (x.float() + 2**30 - 2**30) * 3

    opcase.assert_agrees(lambda x: x * 3, reference, torch.linspace(-2, 2, 64).view(8, 8).sin())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_cpu_makes_the_references_16_bit_products_in_float32(dtype):
    class Products(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.mm.default:
                seen.add(args[0].dtype)
            return op(*args, **(kwargs or {}))

    a, b = (torch.randn(128, 128, generator=torch.Generator().manual_seed(n)) for n in (0, 1))
    a, b, seen = a.to(dtype), b.to(dtype), set()
    got = a @ b
    with Products():
        opcase.assert_close(got, torch.mm, a, b)
    assert seen == {torch.float32, torch.float64}
