"""What kind of thing a leaf is, and the dtypes that follow from that."""

import functools
import numbers
from collections.abc import Callable
from typing import Any, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export
from jax.typing import DTypeLike

type Arrays = tuple[Array, ...]
# JAX cannot type these. A leaf is whatever a caller put in a tree, until it is checked.
type Tree = Any
type Leaf = Any

HALF = (jnp.dtype("float16"), jnp.dtype("bfloat16"))
ARRAY = (jax.Array, np.ndarray, np.generic)


class Shaped(Protocol):
    """An array, or the description of one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...


def each[T](fn: Callable[..., Leaf], tree: T, *more: Tree) -> T:
    """`jax.tree.map`, for a result of the type of `tree`."""
    return cast(T, jax.tree.map(fn, tree, *more))


def is_traced(x: object) -> bool:
    return isinstance(x, jax.core.Tracer)


def is_sparse(x: object) -> bool:
    return hasattr(x, "todense")


def is_float(x: object) -> bool:
    """Whether `x` is a real or complex float, or an array of them."""
    if isinstance(x, float | complex):
        return True
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.inexact)


def is_half(x: object) -> bool:
    return getattr(x, "dtype", None) in HALF


def is_key(x: Shaped) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def is_absent(grad: object) -> bool:
    return grad is None or getattr(grad, "dtype", None) == jax.dtypes.float0


def at_most(bound: int, size: int) -> bool:
    """False for a symbolic size."""
    return not export.is_symbolic_dim(size) and size <= bound


def value(x: Leaf) -> Leaf:
    """A leaf as an array on the device, if it is a ref, a number or on the host."""
    if not (is_traced(x) or isinstance(x, jax.Ref | numbers.Number)):
        return x
    is_ref = isinstance(jax.typeof(x), jax.ref.AbstractRef)
    return on_device(jnp.asarray(x[...] if is_ref else x))


def on_device(x: Array) -> Array:
    on_host = jax.typeof(x).memory_space == jax.memory.Space.Host
    return jax.device_put(x, jax.memory.Space.Device) if on_host else x


def widest(*dtypes: DTypeLike) -> np.dtype:
    """The dtype that holds all of `dtypes`, also under strict promotion."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.dtype(functools.reduce(jnp.promote_types, dtypes))


def widened(x: Array, dtype: DTypeLike = jnp.float32) -> Array:
    """`x`, in `dtype` at least."""
    return x.astype(widest(x.dtype, dtype))


def update_dtype(*arrays: Shaped | None) -> np.dtype:
    """The wider of a gradient's and a parameter's dtype, where either may be None."""
    return widest(*(x.dtype for x in arrays if x is not None))
