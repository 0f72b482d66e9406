import jax
import jax.numpy as jnp

import opcase


@jax.jit
def normalise(x, weight, eps):
    wide = x.astype(jnp.float32)
    scale = jax.lax.rsqrt(jnp.mean(wide * wide, axis=1, keepdims=True) + eps)
    return (wide * scale * weight).astype(x.dtype)


@opcase.kernel("scaled_norm", backend="jax", framework="jax")
def scaled_norm(x, weight, *, eps):
    return normalise(x, weight, eps)
