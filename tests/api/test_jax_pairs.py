"""`assert_agrees` on JAX's arrays."""

import numpy as np
import pytest

from opcase import assert_agrees

jax = pytest.importorskip("jax")
jnp = jax.numpy
pytestmark = pytest.mark.extras


def normal(*shape, dtype="float32"):
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape), dtype)


def norm(x):
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6)).astype(x.dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_right_candidate_agrees_and_a_scaled_one_does_not(dtype):
    x = normal(5, 64, dtype=dtype)
    assert_agrees(
        jax.jit(lambda x: x / jnp.sqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)), norm, x
    )
    with pytest.raises(AssertionError, match=r"elements are wrong|ulp"):
        assert_agrees(lambda x: norm(x) * 1.02, jax.jit(norm), x)
    assert not jax.config.jax_enable_x64


def test_a_custom_vjp_is_checked():
    def sine(slope):
        function = jax.custom_vjp(lambda x: jnp.sin(x))
        function.defvjp(lambda x: (jnp.sin(x), x), lambda x, dy: (slope(x) * dy,))
        return function

    assert_agrees(sine(jnp.cos), jnp.sin, normal(40), grad=True)
    with pytest.raises(AssertionError, match="dx: "):
        assert_agrees(sine(lambda x: jnp.abs(jnp.cos(x))), jnp.sin, normal(40), grad=True)


def test_a_donated_input_stays_the_callers():
    x = normal(40)
    assert_agrees(jax.jit(lambda x: x + x, donate_argnums=0), lambda x: 2 * x, x)
    assert not x.is_deleted()


def test_a_reference_may_loop_and_index():
    def reference(x, rows):
        return jax.lax.scan(lambda total, row: (total + row, total + row), 0 * x[0], x[rows])[1]

    assert_agrees(lambda x, rows: x[rows].cumsum(0), reference, normal(6, 9), jnp.array([4, 0, 2]))
