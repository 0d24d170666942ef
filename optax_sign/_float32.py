"""Trees of half-precision arrays on their way to float32, and back."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from optax_sign import _checks, _part, _rounding, _step, _trees, _xla


def widened(tree: Any) -> Any:
    def widen(x: Any) -> Any:
        if isinstance(x, jax.ShapeDtypeStruct):
            return x.update(dtype=jnp.float32)
        return x[...].astype(jnp.float32)  # The index reads a ref.

    return jax.tree.map(lambda x: widen(x) if _step.is_half(x) else x, tree)


def landed(
    steps: optax.Updates,
    params: optax.Params,
    grads: optax.Updates,
    count: Array,
    seed: Any,
    extra_args: Mapping[str, Any],
    axes: tuple[Hashable, ...] = (),
) -> tuple[optax.Updates, Array]:
    """`steps`, with those of half-precision weights rounded, and the next count.

    `axes` are the named axes over which `grads` may have been averaged since.
    """
    leaves, treedef = jax.tree.flatten(steps, is_leaf=_trees.is_leaf)
    weights, grads = _trees.aligned("params", params, steps), _trees.named(grads)
    half = {
        (i, name): (u, p, grads.get(name))
        for i, ((name, u), p) in enumerate(
            zip(_trees.named(steps).items(), weights, strict=True)
        )
        if _step.is_half(p) and not _trees.is_absent(u)
    }
    layer = _part.among(extra_args).layer
    done, count = _optax_sign_land(half, count, seed, layer, axes, _checks.enabled())
    for i, update in done.items():
        leaves[i] = update
    return jax.tree.unflatten(treedef, leaves), count


@functools.partial(jax.jit, static_argnames=("axes", "checking"))
def _optax_sign_land(
    half: dict[tuple[int, str], Any],
    count: Array,
    seed: Array,
    layer: Array | None,
    axes: tuple[Hashable, ...],
    checking: bool,
) -> tuple[dict[int, Array], ArrayLike]:
    count = _trees.value(count)
    _checks.uncast("The count in state", count, int)
    if axes:
        # Replicas must share their noise, so it draws on the update. That may stand
        # still from step to step, so a checksum of all their gradients joins the seed.
        grads = [_trees.value(g) for *_, g in half.values() if not _trees.is_absent(g)]
        checksum = sum(
            (_rounding.top_bits(g).sum(dtype="uint32") for g in grads), np.uint32(0)
        )
        seed = seed.astype(jnp.uint32) + jax.lax.psum(checksum, axes)
    dither, firsts = _xla.precomputed(
        lambda: (
            _rounding.Dither.draw(count, _rounding.CHAIN_STREAM, seed),
            [
                _rounding.first_position(i, p, layer)
                for (i, _), (_, p, _) in half.items()
            ],
        ),
        [p for _, p, _ in half.values()],
    )

    def land(u: Array, p: Array, g: Array | None, first: Array) -> Array:
        dtype = _step.update_dtype(g, p)
        if g is None or g.shape != u.shape or axes:
            g = u
        u, g = _step.sharded_like(p, (u, g))
        return _rounding.land(dtype, u, p, dither.noise(g, first))

    compiled, calls = jax.jit(land), {}
    for (key, arrays), first in zip(half.items(), firsts, strict=True):
        u, p, g = map(_trees.value, arrays)
        _checks.like(f"updates{key[1]}", u, "its parameter", p)
        g = None if _trees.is_absent(g) else g
        calls[key[0]] = functools.partial(compiled, u, p, g, first)
    done = _xla.in_stacks(calls)
    done |= {i: call() for i, call in calls.items() if i not in done}
    return done, optax.safe_increment(count)
