"""Questions about an array's place on a mesh, and ways to keep that place."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array, NamedSharding
from jax.typing import DTypeLike

from optax_sign._arrays import fences, kinds


def on_a_mesh(*arrays: Array) -> bool:
    return any(not jax.typeof(x).sharding.mesh.empty for x in arrays)


def is_local(*arrays: Array) -> bool:
    """Whether no mesh can split them, not even one that only `jit` knows."""
    return jax.device_count() == 1 and not on_a_mesh(*arrays)


def is_split(x: Array | None) -> bool:
    """Whether `x` is sharded on an explicit mesh."""
    return x is not None and any(of(x).spec)


def of(x: Array) -> NamedSharding:
    sharding: NamedSharding = jax.typeof(x).sharding
    return sharding


def out(x: Array, spec: jax.P | None = None) -> NamedSharding | None:
    """The `out_sharding` that an operation on `x` needs: its own, or one of `spec`."""
    if not is_split(x):
        return None
    return of(x) if spec is None else of(x).update(spec=spec)


def gathered(x: Array) -> Array:
    return jax.sharding.reshard(x, out(x, jax.P())) if is_split(x) else x


def like[T](target: Array, arrays: T) -> T:
    """`arrays`, sharded as `target` is on an explicit mesh."""

    def moved(x: Array) -> Array:
        if of(x).spec == of(target).spec:
            return x
        # Fused into a loop, a reshard could change a CPU's last bit.
        resharded: Array = jax.sharding.reshard(x, of(target))
        return fences.opaque(resharded)

    return kinds.each(moved, arrays)


def varying_axes(x: Array) -> tuple[Hashable, ...]:
    """The axes of a `shard_map` along which `x` is known to differ."""
    aval = jax.typeof(x)
    axes = aval.mat.varying if hasattr(aval, "mat") else aval.vma  # As of jax 0.7.
    return tuple(sorted(axes, key=str))


def zeros_like(x: Array, dtype: DTypeLike) -> Array:
    """`jnp.zeros_like` that keeps the sharding of `x` on its way out of `jit`."""
    if kinds.is_traced(x) and jnp.issubdtype(x.dtype, jnp.number):
        # XLA drops the select, but only after it has passed the sharding through.
        return jnp.where(False, x.real.astype(dtype), jnp.zeros((), dtype))
    return jnp.zeros_like(x, dtype)


def select(condition: Array | bool, new: Array, old: Array | None) -> Array:
    """`new` or `old`, in the dtype and sharding of `new`. Without `old`, zeros."""
    new = kinds.value(new)
    if old is None:
        return jnp.where(condition, new, jnp.zeros((), new.dtype))
    was = kinds.value(old)
    was = was if was.dtype == new.dtype else was.astype(new.dtype)
    return jnp.where(condition, new, like(new, was))
