"""Trees of half-precision arrays on their way to float32, and back."""

import functools
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from optax_sign._arrays import checks, fences, kinds, rounding, sharding, stacking
from optax_sign._arrays.kinds import Leaf, Tree
from optax_sign._jaxprs.questions import ELEMENTWISE
from optax_sign._trees import align
from optax_sign._trees.extras import Extras, Part


def has_half(tree: Tree) -> bool:
    return any(map(kinds.is_half, jax.tree.leaves(tree)))


def widened(tree: Tree) -> Tree:
    def widen(x: Leaf) -> Leaf:
        if isinstance(x, jax.ShapeDtypeStruct):
            return x.update(dtype=jnp.float32)
        return x[...].astype(jnp.float32)  # The index reads a ref.

    return jax.tree.map(lambda x: widen(x) if kinds.is_half(x) else x, tree)


def landed(
    steps: Tree,
    params: Tree,
    grads: Tree,
    count: Array,
    seed: ArrayLike,
    extras: Extras,
    axes: tuple[Hashable, ...] = (),
) -> tuple[Tree, Array]:
    """`steps`, with those of half-precision weights rounded, and the next count.

    `axes` are the named axes over which `grads` may have been averaged since.
    """
    leaves, treedef = jax.tree.flatten(steps, is_leaf=align.is_leaf)
    weights, grads = align.aligned("params", params, steps), align.named(grads)
    half = {
        (i, name): (leaves[i], weights[i], grads.get(name))
        for i, name in enumerate(align.named(steps))
        if kinds.is_half(weights[i]) and not kinds.is_absent(leaves[i])
    }
    done, count = _land(axes, half, count, seed, Part.among(extras).layer)
    for i, update in done.items():
        leaves[i] = update
    return jax.tree.unflatten(treedef, leaves), count


@functools.partial(checks.jit, statics=1, name=f"{ELEMENTWISE}land")
def _land(
    axes: tuple[Hashable, ...],
    half: dict[tuple[int, str], tuple[Leaf, Leaf, Leaf]],
    count: Array,
    seed: ArrayLike,
    layer: Array | None,
) -> tuple[dict[int, Array], Array]:
    count = kinds.value(count)
    checks.uncast("The count in state", count, int)
    if axes:
        # Replicas must share their noise, so it draws on the update. That may stand
        # still from step to step, so a checksum of all their gradients joins the seed.
        grads = [kinds.value(g) for *_, g in half.values() if not kinds.is_absent(g)]
        sums = (rounding.top_bits(g).sum(dtype="uint32") for g in grads)
        checksum = jax.lax.psum(sum(sums, np.uint32(0)), axes)
        seed = jnp.asarray(seed).astype(jnp.uint32) + checksum
    weights = {i: p for (i, _), (_, p, _) in half.items()}
    dither, firsts = fences.precomputed(
        lambda: (
            rounding.Dither.draw(count, rounding.CHAIN_STREAM, seed),
            {i: rounding.first_position(i, p, layer) for i, p in weights.items()},
        ),
        list(weights.values()),
    )

    @jax.jit
    def land(u: Array, p: Array, g: Array | None, first: ArrayLike) -> Array:
        dtype = kinds.update_dtype(g, p)
        if g is None or g.shape != u.shape or axes:
            g = u
        u, g = sharding.like(p, (u, g))
        return rounding.land(dtype, u, p, dither.noise(g, first))

    calls = {}
    for (i, name), arrays in half.items():
        u, p, g = map(kinds.value, arrays)
        checks.like(f"updates{name}", u, "its parameter", p)
        g = None if kinds.is_absent(g) else g
        calls[i] = functools.partial(land, u, p, g, firsts[i])
    done = stacking.in_stacks(calls)
    done |= {i: call() for i, call in calls.items() if i not in done}
    return done, jnp.asarray(optax.safe_increment(count))
