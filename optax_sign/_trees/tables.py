"""The step of some rows of a table, at a cost that does not grow with the table."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import keystr

from optax_sign._arrays import checks, fences, kinds, rounding, sharding
from optax_sign._arrays.formats import Frame
from optax_sign._arrays.kernel import Stepped
from optax_sign._arrays.kinds import Arrays, Leaf, Tree
from optax_sign._arrays.stacking import Job
from optax_sign._trees import align

_LONG = np.dtype("int64"), np.dtype("uint64")


def as_ids(rows: Tree, tree: Tree) -> Tree:
    """`rows` for a `tree` of parameters, in the form that crosses `jit` unharmed."""

    def is_list(path: align.Path, x: object) -> bool:
        return isinstance(x, list | tuple) and keystr(path) in names

    def convert(ids: Leaf) -> Leaf:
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
    names = align.named(tree)
    return jax.tree.map_with_path(
        lambda _, ids: convert(ids), rows, is_leaf=is_list, is_leaf_takes_path=True
    )


def step_rows(job: Job, ids: Array) -> Stepped:
    """The step of a job whose gradient has a row for each of `ids`."""
    kernel, table = job.jitted.kernel, job.stored[0]
    ids, g = _summed(ids, job.g, table)
    if kernel.verdict:
        ids = jnp.where(kernel.verdict.live, ids, table.shape[0])
    row_size = rounding.uint32(math.prod(table.shape[1:]))
    firsts = job.first + ids.astype(jnp.uint32) * row_size

    def get(x: Array) -> Array:
        return x.at[ids].get(mode="clip", out_sharding=sharding.out(x, jax.P()))

    def put(x: Array, rows: Array) -> Array:
        return x.at[ids].set(rows, mode="drop", out_sharding=sharding.out(x))

    def stepped() -> tuple[Array, Arrays, Frame]:
        stored, p = jax.tree.map(get, (job.stored, job.p))
        return *jax.vmap(job.jitted.step)(stored, g, p, firsts), kernel.frame

    # The rows are read before the tables change, or XLA would copy those. The frame
    # passes through so that a rewrite of the other rows waits too, also on a GPU.
    update, rows, frame = lax.optimization_barrier(fences.fenced(stepped))
    stored = kernel.format.idle(job.stored, frame, kernel.new_frame)
    zeros = jnp.zeros_like(table if job.p is None else job.p, update.dtype)
    # XLA turns the caller's `p + update` into a scatter in place.
    update = zeros.at[ids].add(update, mode="drop", out_sharding=sharding.out(zeros))
    return update, tuple(map(put, stored, rows))


def true_gradient(name: str, ids: Array, g: Array, table: Array | None) -> Array:
    """The rows of the table's gradient that are not zero, among some that are."""
    checks.params_given("guarded with rows", table)
    assert table is not None
    check(name, ids, g, table)
    ids, g = _summed(ids, g, table)
    return jnp.where(lax.broadcast_in_dim(ids != table.shape[0], g.shape, (0,)), g, 0)


def check(name: str, ids: Array, g: Array, table: Array) -> None:
    checks.array(f"rows{name}", ids)
    checks.dtype(f"rows{name}", ids, int, "pass integer ids, or None for a dense leaf.")
    if not table.ndim or table.shape[0] == 0:
        raise ValueError(f"rows{name} must be None, as its parameter has no rows.")
    rows = jax.ShapeDtypeStruct(ids.shape + table.shape[1:], table.dtype)
    checks.like(f"updates{name}", g, f"params{name}[rows{name}]", rows)


def _summed(ids: Array, g: Array, table: Array) -> tuple[Array, Array]:
    """Each id once, with the sum of its gradients. The rest point past the table."""
    ids, g = map(sharding.gathered, (ids, g))
    ids = ids.reshape(-1).astype(ids.dtype if ids.dtype.itemsize >= 4 else jnp.int32)
    g = kinds.widened(g.reshape(ids.shape + table.shape[1:]))
    end, places = jnp.asarray(table.shape[0]).astype(ids.dtype), jnp.arange(ids.size)
    ids = jnp.where(ids < 0, ids + end, ids)
    ids, order = lax.sort_key_val(jnp.where((ids < 0) | (ids > end), end, ids), places)
    # A run of equal ids is gathered in the place where it starts.
    starts = lax.cummax(jnp.where(ids != jnp.roll(ids, 1), places, 0))
    sums = jnp.zeros_like(g).at[starts].add(g[order])
    return jnp.where(starts == places, ids, end), sums
