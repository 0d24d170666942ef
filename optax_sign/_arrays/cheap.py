"""Elementwise operations in fewer CPU instructions than their plain forms take.

Each names its plain form, and how it differs.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from optax_sign._arrays import shapes


def maximum(bound: ArrayLike, x: Array) -> Array:
    """`jnp.maximum` in one CPU instruction, not four. Only `x` passes on a NaN."""
    return jnp.where(x < bound, bound, x)


def minimum(bound: ArrayLike, x: Array) -> Array:
    """`jnp.minimum`, likewise."""
    return jnp.where(x > bound, bound, x)


def sign(x: Array) -> Array:
    """`jnp.sign` in fewer CPU instructions. Zero and NaN are their own signs."""
    word = np.dtype(f"uint{8 * x.dtype.itemsize}")
    sign_bit, one = np.array([-0.0, 1.0], x.dtype).view(word)
    bits = lax.bitcast_convert_type(x, word) & sign_bit | one
    unit = lax.bitcast_convert_type(bits, x.dtype)
    return jnp.where(abs(x) > 0, unit, lax.stop_gradient(x))


def sign_times(g: Array, x: Array) -> Array:
    """`jnp.sign(g) * x`, likewise, but just `x` where `g` is 0 or NaN."""
    return jnp.where(g < 0, -x, x)


def tabulated(fn: Callable[[int], Array]) -> Callable[[Array], Array]:
    """`fn` of an array of signs, from its three values. XLA would call it for each."""
    below, zero, above = fn(-1), fn(0), fn(1)
    # Where it is chosen, adding `s` adds 0 or passes on a NaN.
    return lambda s: jnp.where(s > 0, above, jnp.where(s < 0, below, zero + s))


def cast_where(
    condition: Array, finite: Array, other: Array, dtype: DTypeLike
) -> Array:
    """`jnp.where(...).astype(dtype)`, without the steps for NaN of a cast to bfloat16.

    Half of the last place is added to `finite` alone, as it could carry a NaN over into
    0. So `other` is truncated.
    """
    if dtype != jnp.bfloat16:
        return jnp.where(condition, finite, other).astype(dtype)
    is_slow = shapes.vector_shape(finite.shape) != finite.shape
    bits = (_as_floats if is_slow else _as_integers)(condition, finite, other)
    return (bits >> 16).astype(jnp.uint16).view(dtype)


def _as_integers(condition: Array, finite: Array, other: Array) -> Array:
    return jnp.where(condition, finite.view("uint32") + 0x8000, other.view("uint32"))


def _as_floats(condition: Array, finite: Array, other: Array) -> Array:
    """The same bits. Code without vectors pays for each move to an integer register."""
    half = (finite * 2.0**-8).view("uint32") & np.uint32(0xFF800000)
    return jnp.where(condition, finite + half.view("float32"), other).view("uint32")
