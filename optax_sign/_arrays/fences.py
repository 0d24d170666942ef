"""Ways to tell XLA on CPU what to compute first, and what to keep apart.

Other devices get the plain form, unless a function says otherwise.
"""

from collections.abc import Callable, Sequence
from typing import cast

import jax.numpy as jnp
from jax import Array, lax

from optax_sign._arrays.kinds import Arrays, Tree, at_most, each


def by_device[T](cpu: Callable[[], T], others: Callable[[], T]) -> T:
    return cast(T, lax.platform_dependent(cpu=cpu, default=others))


def branch[T](condition: Array, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
    return cast(T, lax.cond(condition, then, otherwise))


def true() -> Array:
    """A condition that XLA cannot read."""
    return cast(Array, lax.optimization_barrier(jnp.bool_(True)))


def opaque[T](x: T) -> T:
    """`x`, hidden from XLA's algebra."""
    return by_device(lambda: lax.optimization_barrier(x), lambda: x)


def fenced[T](fn: Callable[[], T]) -> T:
    """`fn()`, finished before anything uses it.

    XLA on CPU pastes cheap arithmetic into each loop that needs its result. A branch
    on a condition that it cannot read is the one thing that it neither fuses across
    nor reorders, on every version of JAX that we support.
    """

    def never() -> T:
        return each(jnp.zeros_like, fn())

    return by_device(lambda: branch(true(), fn, never), fn)


def in_place_if[T](condition: Array, fn: Callable[[T], T], x: T) -> T:
    """`fn(x) if condition else x`, as a loop of one turn or none. A branch may copy."""
    return cast(T, lax.fori_loop(0, condition.astype(jnp.int32), lambda _, x: fn(x), x))


def in_order(
    first: Callable[[], Array], then: Callable[[], Arrays], old: Arrays
) -> Arrays:
    """`(first(), *then())`, which replace `old`, with `first` finished first.

    Otherwise XLA copies every array that `first` reads and `then` overwrites.
    """

    def once[T](go: Array, fn: Callable[[], T], old: Tree) -> T:
        def never() -> T:
            # Just `old`, but varying over the axes of a shard_map as `fn()` does.
            return each(lambda a, b: jnp.where(False, a, b), fn(), old)

        return branch(go, fn, never)

    def on_cpu() -> Arrays:
        result, done = once(true(), lambda: (first(), true()), (old[0], False))
        return result, *once(done, then, old[1:])

    return by_device(on_cpu, lambda: (first(), *then()))


def precomputed[T](scalars: Callable[[], T], users: Sequence[Array]) -> T:
    """`scalars()`, kept out of the loops over `users`, unless those are few and small.

    XLA would redo the arithmetic in every loop, and paste any constant into it.
    Kept out, the leaves of one shape also share their machine code.
    """
    size = sum(x.size for x in users)
    is_brief = len(users) <= 32 and at_most(2**20, size)
    return scalars() if is_brief else fenced(scalars)
