"""Reshapes for the arrays that XLA on CPU would run on scalars."""

import math
from collections.abc import Callable

from jax import Array, export, lax

from optax_sign._arrays import fences, sharding
from optax_sign._arrays.kinds import Arrays, each


def vectorized(fn: Callable[[Arrays, Array], Arrays], old: Arrays, g: Array) -> Arrays:
    """`fn(old, g)`, which replaces `old`. If it reshapes, XLA must store all of `g`."""
    shape = vector_shape(g.shape)
    if shape == g.shape or sharding.on_a_mesh(*old, g):
        return fn(old, g)

    def on_cpu() -> Arrays:
        args = each(lambda x: x.reshape(shape), (old, g))
        new = lax.cond(fences.true(), fn, lambda old, _: old, *args)
        return tuple(x.reshape(g.shape) for x in new)

    return fences.by_device(on_cpu, lambda: fn(old, g))


def vector_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A shape that XLA vectorizes, if merging or splitting odd axes gives one.

    The mesh of `jit`'s `in_shardings` cannot be seen from here, and a reshape would
    undo its sharding. But a mesh of 2, 4, 8, ... devices never splits an odd axis.
    """
    size = math.prod(shape)
    if export.is_symbolic_dim(size) or size < 2**14:
        return shape
    # XLA loops over the last axis. It gives up on vectors if that is short, as in
    # (out, in, 3, 3). It also does if that is odd, and is halved between two threads
    # for want of other axes.
    last = next(n for n in reversed(shape) if n != 1)
    if last % 2 == 0 or (last > 32 and size >= 64 * last):
        return shape
    if even := [axis for axis, n in enumerate(shape) if n % 2 == 0]:
        return *shape[: even[-1]], math.prod(shape[even[-1] :])
    pieces = max(n for n in range(1, min(size // 512, 1024) + 1) if size % n == 0)
    return (pieces, size // pieces) if pieces > 1 else shape
