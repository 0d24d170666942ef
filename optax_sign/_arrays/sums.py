"""A sum over arrays for which XLA on CPU makes no copy of them."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax

from optax_sign._arrays import fences, kinds, sharding

_SMALL = 2**12


def total(fn: Callable[[Array], Array], arrays: Sequence[Array]) -> Array:
    """`sum(fn(x).sum() for x in arrays)` for an elementwise `fn`, with no temporary."""

    plain: Callable[[Array], Array] = jax.jit(lambda x: fn(x).sum())

    def in_pieces(x: Array) -> Array:
        is_large = not export.is_symbolic_dim(x.size) and x.size > _SMALL
        if not (is_large and sharding.is_local(x)):
            return plain(x)
        piece = next((n for n in range(128, 2048) if x.size % n == 0), None)
        if piece is None:
            return plain(x)
        # XLA stores what it sums, unless there is a second result. Then it adds in
        # sequence, so the pieces must be short. From jax 0.12, two dtypes have a
        # quicker way, which XLA takes if that result goes unused.
        y, add = fn(x.reshape(-1, piece)), functools.partial(jax.tree.map, lax.add)
        a, b = lax.reduce((y, -y), (np.zeros((), y.dtype),) * 2, add, [1])
        sums = a if x.dtype in ("float32", "bfloat16") else jnp.maximum(a, b)
        return sums.sum()

    def on_cpu() -> Array:
        # Seen through, a cast that `fn` shares with the step would be stored for both.
        # Small arrays are joined, as each sum would be compiled and launched alone.
        groups: dict[str | int, list[Array]] = {}
        for i, x in enumerate(map(lax.optimization_barrier, arrays)):
            is_small = kinds.at_most(_SMALL, x.size) and sharding.is_local(x)
            groups.setdefault(x.dtype.name if is_small else i, []).append(x)
        joined = (jnp.concatenate(x, None) if x[1:] else x[0] for x in groups.values())
        return _added(map(jax.jit(in_pieces), joined))

    def default() -> Array:
        return _added(map(plain, arrays))

    if sharding.on_a_mesh(*arrays):
        return default()
    return fences.by_device(on_cpu, default)


def _added(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)
