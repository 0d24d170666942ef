"""Makes any transformation right on half-precision weights."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from optax_sign import _checks, _rounding, _step, _trees, _xla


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
    Under `pmap` or `vmap`, average the gradients before it and not inside, since they
    feed the noise that replicas must share.

    Args:
        tx: Any transformation, or an `optax.MultiSteps`.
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
        with _xla.fusing(any(map(_step.is_half, jax.tree.leaves(updates)))):
            steps, inner_state = inner.update(
                wide_grads, state.inner_state, wide_params, **extra_args
            )
        steps, count = _landed(steps, params, updates, state.roundings, seed)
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
) -> tuple[optax.Updates, Array]:
    """`steps`, with those of half-precision weights rounded, and the next count."""
    leaves, treedef = jax.tree.flatten(steps, is_leaf=_trees.is_leaf)
    weights, grads = _trees.aligned("params", params, steps), _trees.named(grads)
    half = {
        (i, name): (u, p, grads.get(name))
        for i, ((name, u), p) in enumerate(
            zip(_trees.named(steps).items(), weights, strict=True)
        )
        if _step.is_half(p) and not _trees.is_absent(u)
    }
    landed, count = _land(half, count, seed, _checks.enabled())
    for (i, _), update in landed.items():
        leaves[i] = update
    return jax.tree.unflatten(treedef, leaves), count


@functools.partial(jax.jit, static_argnames="checking")
def _land(
    half: dict[tuple[int, str], Any], count: Array, seed: Array, checking: bool
) -> tuple[dict[tuple[int, str], Array], ArrayLike]:
    count = _trees.value(count)
    _checks.uncast("The count in state", count, int)
    dither, firsts = _xla.precomputed(
        lambda: (
            _rounding.Dither.draw(count, _rounding.CHAIN_STREAM, seed),
            [_rounding.first_position(i) for i, _ in half],
        ),
        [p for _, p, _ in half.values()],
    )

    def land(u: Array, p: Array, g: Array | None, first: Array) -> Array:
        dtype = _step.update_dtype(g, p)
        if g is None or g.shape != u.shape or _may_be_averaged(g, u):
            g = u
        u, g = _step.sharded_like(p, (u, g))
        return _rounding.land(dtype, u, p, dither.noise(g, first))

    compiled, landed = jax.jit(land), {}
    for (key, arrays), first in zip(half.items(), firsts, strict=True):
        u, p, g = map(_trees.value, arrays)
        _checks.like(f"updates{key[1]}", u, "its parameter", p)
        landed[key] = compiled(u, p, None if _trees.is_absent(g) else g, first)
    return landed, optax.safe_increment(count)


def _may_be_averaged(g: Array, u: Array) -> bool:
    """Whether the replicas of a `shard_map` may differ in `g` while they share `u`."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    if not axes:
        return False

    def varying(*arrays: Array) -> Any:
        """A type that differs only in the axes over which the arrays vary."""
        return jax.typeof(sum(map(jnp.count_nonzero, arrays), jnp.zeros((), int)))

    # With `check_vma=False`, not even the axes' own index is known to vary.
    is_tracked = varying(jax.lax.axis_index(axes)) != varying(jnp.zeros(()))
    return not is_tracked or varying(g, u) != varying(u)
