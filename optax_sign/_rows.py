"""The step of some rows of a table, at a cost that does not grow with the table."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import KeyPath, keystr

from optax_sign import _checks, _rounding, _trees, _xla
from optax_sign._step import Leaf, Step, is_split
from optax_sign._storage import Frame
from optax_sign._xla import Arrays

_LONG = np.dtype("int64"), np.dtype("uint64")


def as_ids(rows: Any, tree: Any) -> Any:
    """`rows` for a `tree` of parameters, in the form that crosses `jit` unharmed."""

    def is_list(path: KeyPath, x: Any) -> bool:
        return isinstance(x, list | tuple) and keystr(path) in names

    def convert(ids: Any) -> Any:
        if isinstance(ids, list | tuple):
            return jnp.asarray(jax.tree.map(convert, ids), None if ids else int)
        # Without x64, jit would keep the low 32 bits, and so might name a real row.
        dtype = jax.dtypes.canonicalize_dtype(np.int64)
        top = np.iinfo(dtype).max
        if type(ids) is int:
            return max(-top, min(ids, top))
        if isinstance(ids, np.ndarray | np.generic) and ids.dtype in _LONG:
            return np.clip(ids, -top, top).astype(dtype)
        return ids

    if rows is None:
        return None
    names = _trees.named(tree)
    return jax.tree.map_with_path(
        lambda _, ids: convert(ids), rows, is_leaf=is_list, is_leaf_takes_path=True
    )


def step_rows(step: Step, leaf: Leaf, g: Array, ids: Array) -> tuple[Array, Arrays]:
    """Like `step.dense`, for a gradient that has a row for each of `ids`."""
    step.check(leaf, g)
    table = leaf.stored[0]
    _check(leaf.name, ids, g, table)
    kernel = jax.vmap(step.kernel(leaf, g))
    ids, g = _summed(ids, g, table)
    if step.verdict:
        ids = jnp.where(step.verdict.live, ids, table.shape[0])
    row_size = _rounding.uint32(math.prod(table.shape[1:]))
    firsts = leaf.first + ids.astype(jnp.uint32) * row_size

    def get(x: Array) -> Array:
        return x.at[ids].get(mode="clip", out_sharding=_sharding(x, whole=True))

    def put(x: Array, rows: Array) -> Array:
        return x.at[ids].set(rows, mode="drop", out_sharding=_sharding(x))

    def stepped() -> tuple[Array, Arrays, Frame]:
        stored, p = jax.tree.map(get, (leaf.stored, leaf.p))
        return *kernel(stored, g, p, firsts), step.frame

    # The rows are read before the tables change, or XLA would copy those. The frame
    # passes through the fence so that a rewrite of the other rows waits for it too.
    update, rows, frame = _xla.fenced(stepped)
    stored = step.format.idle(leaf.stored, frame, step.new_frame)
    zeros = jnp.zeros_like(table if leaf.p is None else leaf.p, update.dtype)
    # XLA turns the caller's `p + update` into a scatter in place.
    update = zeros.at[ids].add(update, mode="drop", out_sharding=_sharding(zeros))
    return update, tuple(map(put, stored, rows))


def true_gradient(name: str, ids: Array, g: Array, table: Array | None) -> Array:
    """The rows of the table's gradient that are not zero, among some that are."""
    _checks.params_given("guarded with rows", table)
    assert table is not None
    _check(name, ids, g, table)
    ids, g = _summed(ids, g, table)
    return jnp.where(lax.broadcast_in_dim(ids != table.shape[0], g.shape, (0,)), g, 0)


def _check(name: str, ids: Any, g: Any, table: Array) -> None:
    _checks.array(f"rows{name}", ids)
    _checks.dtype(
        f"rows{name}", ids, int, "pass integer ids, or None for a dense leaf."
    )
    if not table.ndim or table.shape[0] == 0:
        raise ValueError(f"rows{name} must be None, as its parameter has no rows.")
    rows = jax.ShapeDtypeStruct(ids.shape + table.shape[1:], table.dtype)
    _checks.like(f"updates{name}", g, f"params{name}[rows{name}]", rows)


def _summed(ids: Array, g: Array, table: Array) -> tuple[Array, Array]:
    """Each id once, with the sum of its gradients. The rest point past the table."""
    ids, g = (
        jax.sharding.reshard(x, _sharding(x, whole=True)) if is_split(x) else x
        for x in (ids, g)
    )
    ids = ids.reshape(-1).astype(ids.dtype if ids.dtype.itemsize >= 4 else jnp.int32)
    g = g.reshape(ids.shape + table.shape[1:])
    g = g.astype(_checks.widest(g.dtype, jnp.float32))
    end, places = jnp.asarray(table.shape[0]).astype(ids.dtype), jnp.arange(ids.size)
    ids = jnp.where(ids < 0, ids + end, ids)
    ids, order = lax.sort_key_val(jnp.where((ids < 0) | (ids > end), end, ids), places)
    # A run of equal ids is gathered in the place where it starts.
    starts = lax.cummax(jnp.where(ids != jnp.roll(ids, 1), places, 0))
    return jnp.where(starts == places, ids, end), jnp.zeros_like(g).at[starts].add(
        g[order]
    )


def _sharding(x: Array, whole: bool = False) -> Any:
    """On an explicit mesh, that of `x` or one that splits nothing; otherwise None."""
    sharding = jax.typeof(x).sharding
    if not is_split(x):
        return None
    return sharding.update(spec=jax.P()) if whole else sharding
