"""A gradient's global norm, right at any magnitude and on any mesh."""

import contextlib
import functools
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from optax_sign._arrays import checks, kinds, sharding, sums
from optax_sign._arrays.kinds import Leaf, Tree
from optax_sign._trees import align, tables


class Norm(NamedTuple):
    """A norm of `size / scale`, which itself may be too large for a float."""

    size: Array
    scale: Array

    @classmethod
    def of(cls, squares: Array) -> "Norm":
        """From the result of `squares`."""
        down, (huge, usual, tiny) = _scales(squares.dtype)[0], squares

        def root(x: Array) -> Array:  # With a derivative at 0.
            return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))

        rest = root(tiny) * down
        rest = jnp.where(usual == 0, rest, root(usual + rest**2))
        size = jnp.where(huge == 0, rest, root(huge + (rest * down) ** 2))
        return cls(size, jnp.where(huge == 0, 1, down))

    def clipping(self, max_norm: ArrayLike) -> tuple[Array, Array]:
        """Two factors that clip a gradient to `max_norm`. As one they may underflow."""
        limit = jnp.asarray(max_norm).astype(self.size.dtype).reshape(())
        clips = self.size / self.scale > limit
        ratio = limit / jnp.where(clips, self.size, 1)
        return jnp.where(clips, self.scale, 1), jnp.where(clips, ratio, 1)


def _scales(dtype: np.dtype) -> np.ndarray:
    """A square needs twice a float's range, which three of these cover with room."""
    step = 2.0 ** (jnp.finfo(dtype).maxexp * 5 // 8)
    return np.array([1 / step, 1, step], dtype)


def dtype_for(tree: Tree) -> np.dtype:
    """The real dtype of a tree's norm."""
    floats = filter(kinds.is_float, jax.tree.leaves(tree))
    dtypes = {
        jax.dtypes.canonicalize_dtype(getattr(x, "dtype", type(x))) for x in floats
    }
    return jnp.finfo(kinds.widest(jnp.float32, *dtypes)).dtype


def squares(
    grads: Tree, params: Tree, rows: Tree = None, dtype: np.dtype | None = None
) -> Array:
    """The sum of all squares, in three parts, one per scale. Those of trees add up."""
    weights = align.aligned("params", None, grads)
    with contextlib.suppress(ValueError):  # They differ under `optax.lookahead`.
        weights = align.aligned("params", params, grads)
    weights = [p if kinds.is_float(p) else None for p in weights]
    dtype = dtype_for(grads) if dtype is None else dtype
    return _squares(dtype, grads, weights, tables.as_ids(rows, grads))


@functools.partial(checks.jit, statics=1)
def _squares(dtype: np.dtype, grads: Tree, weights: list[Leaf], rows: Tree) -> Array:
    groups: dict[tuple[tuple[Hashable, ...], ...], list[Array]] = {}
    rows = align.spread("rows", rows, grads)
    for (name, g), p, ids in zip(
        align.named(grads).items(), weights, rows, strict=True
    ):
        if kinds.is_absent(g):
            continue
        g, p = kinds.value(g), kinds.value(p)
        checks.array(f"updates{name}", g)
        if ids is not None:
            g = tables.true_gradient(name, kinds.value(ids), g, p)
        shards = sharding.varying_axes(g if p is None else p)
        parts = [g.real, g.imag] if jnp.iscomplexobj(g) else [g]
        groups.setdefault((shards, sharding.varying_axes(g)), []).extend(parts)

    total = jnp.zeros(3, dtype)
    for (shards, varying), arrays in groups.items():
        local = _local_squares(arrays, dtype)
        # Replicas whose gradients are yet to be averaged must still decide alike.
        replicas = tuple(axis for axis in varying if axis not in shards)
        total += lax.psum(lax.pmean(local, replicas), shards)
    return total


def _local_squares(arrays: list[Array], dtype: np.dtype) -> Array:
    def at(scale: ArrayLike) -> Array:
        return sums.total(lambda x: jnp.square(x.astype(dtype) * scale), arrays)

    down, one, up = scales = _scales(dtype)
    plain = at(one)
    # Only a sum that is out of range takes a second pass.
    scale = jnp.where(plain > up, down, jnp.where(plain < down, up, one))
    total = lax.cond(scale == one, lambda: plain, lambda: at(scale))
    # One by one, as on jax 0.7 a constant array would break a caller's refs.
    return jnp.stack([jnp.where(scale == s, total, 0) for s in scales])
