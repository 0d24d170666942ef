"""Runs a transformation in float32, for the sake of half-precision weights."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from optax_sign import _checks, _jaxprs, _part, _step, _xla
from optax_sign._float32 import landed, widened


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
    inner, seed = _checks.transformation(tx), _checks.seed(seed)

    def init(params: optax.Params) -> optax.OptState:
        return InFloat32State(jnp.zeros((), jnp.int32), inner.init(widened(params)))

    def update(
        updates: optax.Updates,
        state: Any,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        _checks.params_given("in_float32", params)
        _checks.wrapper_state("in_float32", state, InFloat32State)
        wide_grads, wide_params = widened((updates, params))
        extra_args = _part.passed_on(extra_args, updates, wide_grads)

        def step() -> tuple[optax.Updates, optax.OptState]:
            with _xla.fusing(any(map(_step.is_half, jax.tree.leaves(updates)))):
                return inner.update(
                    wide_grads, state.inner_state, wide_params, **extra_args
                )

        steps, inner_state = step()
        rounds = any(map(_step.is_half, jax.tree.leaves(params)))
        axes = _jaxprs.named_axes(step, (updates, state)) if rounds else ()
        steps, count = landed(
            steps, params, updates, state.roundings, seed, extra_args, axes
        )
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
        steps, count = landed(updates, params, updates, state.count, seed, extra_args)
        return steps, RoundingState(count)

    return optax.GradientTransformationExtraArgs(init, update)
