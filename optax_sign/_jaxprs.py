"""All that reads jaxprs, whose details differ between versions of JAX."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.interpreters import ad


def named_axes(fn: Callable[[], Any], inputs: Any) -> tuple[Hashable, ...]:
    """The axes of a `pmap`, `vmap` or `shard_map` over which `fn()` communicates."""
    if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(inputs)):
        return ()

    def run() -> None:
        fn()

    try:
        effects: Any = jax.make_jaxpr(run)().effects
    except jax.errors.JAXTypeError:  # It needs concrete values, as under an eager grad.
        return ()
    names = (e.name for e in effects if type(e).__name__ == "NamedAxisEffect")
    return tuple(sorted(names, key=str))


def varying_axes(x: Any) -> tuple[Hashable, ...]:
    """The axes of a `shard_map` along which `x` is known to differ."""
    aval: Any = jax.typeof(x)
    axes = aval.mat.varying if hasattr(aval, "mat") else aval.vma  # As of jax 0.7.
    return tuple(sorted(axes, key=str))


def zeros_for[T](fn: Callable[[], T]) -> Callable[[], T]:
    """A function that gives zeros of the types of `fn()`, sharding and all."""
    jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)()
    treedef = jax.tree.structure(shapes)
    return lambda: jax.tree.unflatten(treedef, map(ad.zeros_like_aval, jaxpr.out_avals))
