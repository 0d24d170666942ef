"""Runs a transformation in float32, for the sake of half-precision weights."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from optax_sign import _checks, _jaxprs, _rounding, _step, _trees, _xla


class RoundingState(NamedTuple):
    count: Array  # type: ignore[assignment]


class InFloat32State(NamedTuple):
    # Not `count`, so that `optax.tree.get(state, "count")` still finds just one.
    roundings: Array
    inner_state: optax.OptState


def in_float32(
    tx: optax.GradientTransformation | optax.MultiSteps, *, seed: ArrayLike = 0
) -> optax.GradientTransformationExtraArgs:
    """Runs `tx` in float32, and rounds its update once, stochastically.

    `tx` sees bfloat16 and float16 gradients and parameters as float32, in `init` too.
    Other leaves, and extra arguments, reach it as they are. Put the whole chain inside:
    if anything changes the update afterwards, half-precision weights can freeze.
    The weights still have few bits, so a `tx` that recovers its own state from them,
    such as `optax.contrib.mechanize`, needs float32 weights.

    Args:
        tx: A transformation, or an `optax.MultiSteps`.
        seed: An integer that, with the step, the position and the gradient, decides
            the noise.

    Example:
        >>> chain = optax.chain(optax_sign.adamax(2e-3), optax.scale(0.5))
        >>> tx, params = optax_sign.in_float32(chain), jnp.ones(10_000, jnp.bfloat16)
        >>> updates, _ = tx.update(jnp.ones_like(params), tx.init(params), params)
        >>> params = optax.apply_updates(params, updates)
        >>> print(f"{params.astype(jnp.float32).mean():.3f}")
        0.999
    """
    if not all(callable(getattr(tx, name, None)) for name in ("init", "update")):
        raise TypeError(
            f"tx must be a transformation, with init and update; got {tx!r}."
        )
    if isinstance(tx, optax.MultiSteps):
        tx = optax.GradientTransformationExtraArgs(tx.init, tx.update)
    inner, seed = optax.with_extra_args_support(tx), _checks.seed(seed)

    def init(params: optax.Params) -> optax.OptState:
        return InFloat32State(jnp.zeros((), jnp.int32), inner.init(_widened(params)))

    def update(
        updates: optax.Updates,
        state: Any,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        _checks.params_given("in_float32", params)
        if not isinstance(state, InFloat32State):
            raise TypeError(
                f"state must be in_float32's; got {type(state).__name__}. Restore a "
                "checkpoint with tx.init(params) as the target. To wrap a run under "
                "way, use tx.init(params)._replace(inner_state=state)."
            )
        wide_grads, wide_params = _widened((updates, params))

        def step() -> tuple[optax.Updates, optax.OptState]:
            with _xla.fusing(any(map(_step.is_half, jax.tree.leaves(updates)))):
                return inner.update(
                    wide_grads, state.inner_state, wide_params, **extra_args
                )

        steps, inner_state = step()
        is_traced = any(map(_trees.is_traced, jax.tree.leaves((updates, state))))
        rounds = any(map(_step.is_half, jax.tree.leaves(params)))
        axes = _jaxprs.named_axes(step) if rounds and is_traced else ()
        steps, count = _landed(steps, params, updates, state.roundings, seed, axes)
        return steps, InFloat32State(count, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def round_stochastically(seed: ArrayLike = 0) -> optax.GradientTransformationExtraArgs:
    """The last step of `in_float32`, for a chain that is float32 inside already.

    It moves each update `u` so that `p + u` is one of the two nearest values of a
    bfloat16 or float16 `p`, with `E[p + u]` unchanged. Wider weights are left alone,
    and `jax.grad` passes straight through. If anything changes the update afterwards,
    the weights can freeze. A half-precision update that is as large as its weight
    cannot always reach those two values, and is then off by its own last place at most.

    Args:
        seed: An integer that, with the step, the position and `u`, decides the noise.

    Example:
        >>> tx = optax.chain(optax.sgd(1e-3), optax_sign.round_stochastically())
        >>> params = jnp.ones(10_000, jnp.bfloat16)
        >>> updates, _ = tx.update(jnp.ones_like(params), tx.init(params), params)
        >>> params = optax.apply_updates(params, updates)
        >>> print(f"{params.astype(jnp.float32).mean():.3f}")
        0.999
    """
    seed = _checks.seed(seed)

    def init(params: optax.Params) -> optax.OptState:
        return RoundingState(jnp.zeros((), jnp.int32))

    def update(
        updates: optax.Updates,
        state: Any,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        _checks.params_given("round_stochastically", params)
        steps, count = _landed(updates, params, updates, state.count, seed)
        return steps, RoundingState(count)

    return optax.GradientTransformationExtraArgs(init, update)


def _widened(tree: Any) -> Any:
    def widen(x: Any) -> Any:
        if isinstance(x, jax.ShapeDtypeStruct):
            return x.update(dtype=jnp.float32)
        return x[...].astype(jnp.float32)  # The index reads a ref.

    return jax.tree.map(lambda x: widen(x) if _step.is_half(x) else x, tree)


def _landed(
    steps: optax.Updates,
    params: optax.Params,
    grads: optax.Updates,
    count: Array,
    seed: Any,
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
    landed, count = _land(half, count, seed, axes, _checks.enabled())
    for (i, _), update in landed.items():
        leaves[i] = update
    return jax.tree.unflatten(treedef, leaves), count


@functools.partial(jax.jit, static_argnames=("axes", "checking"))
def _land(
    half: dict[tuple[int, str], Any],
    count: Array,
    seed: Array,
    axes: tuple[Hashable, ...],
    checking: bool,
) -> tuple[dict[tuple[int, str], Array], ArrayLike]:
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
            [_rounding.first_position(i) for i, _ in half],
        ),
        [p for _, p, _ in half.values()],
    )

    def land(u: Array, p: Array, g: Array | None, first: Array) -> Array:
        dtype = _step.update_dtype(g, p)
        if g is None or g.shape != u.shape or axes:
            g = u
        u, g = _step.sharded_like(p, (u, g))
        return _rounding.land(dtype, u, p, dither.noise(g, first))

    compiled, landed = jax.jit(land), {}
    for (key, arrays), first in zip(half.items(), firsts, strict=True):
        u, p, g = map(_trees.value, arrays)
        _checks.like(f"updates{key[1]}", u, "its parameter", p)
        landed[key] = compiled(u, p, None if _trees.is_absent(g) else g, first)
    return landed, optax.safe_increment(count)
