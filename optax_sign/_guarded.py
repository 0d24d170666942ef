"""Clipping by the global norm, and skipping a gradient that is not finite."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from optax_sign import _checks, _jaxprs, _norm, _part, _step, _trees, _xla
from optax_sign._float32 import landed, widened
from optax_sign._gate import Gate
from optax_sign._kernel import Verdict
from optax_sign._norm import Norm


class GuardedState(NamedTuple):
    """The state of `guarded`.

    Attributes:
        norm: The global norm of the last gradient, before clipping.
        skipped: The number of steps that were skipped so far.
        applied: The number of the others.
        inner_state: The state of `tx`.
    """

    norm: Array
    skipped: Array
    applied: Array
    inner_state: optax.OptState


def guarded(
    tx: optax.GradientTransformation | optax.MultiSteps,
    max_norm: optax.ScalarOrSchedule | None = None,
    *,
    seed: ArrayLike = 0,
) -> optax.GradientTransformationExtraArgs:
    """Clips the gradient by its global norm, and skips it if it is not finite.

    A skipped step has an update of zeros, and changes no bit of the state of `tx`. Like
    `in_float32`, this runs `tx` in float32 and rounds its update once, stochastically.
    So put it outermost, or just inside `accumulated`.

    Args:
        tx: A transformation. It gets any extra arguments.
        max_norm: Above 0, or a schedule of the number of applied steps, or None.
        seed: As in `in_float32`.

    Example:
        >>> tx, params = optax_sign.guarded(optax.sgd(1.0), 2.5), jnp.zeros(2)
        >>> updates, state = tx.update(jnp.array([3.0, 4.0]), tx.init(params), params)
        >>> print(updates, state.norm)
        [-1.5 -2. ] 5.0
        >>> updates, state = tx.update(jnp.array([3.0, jnp.nan]), state, params)
        >>> print(updates, state.norm, state.skipped)
        [0. 0.] nan 1
    """
    inner, seed = _checks.transformation(tx), _checks.seed(seed)
    if max_norm is not None and not callable(max_norm):
        _checks.hyperparameter("max_norm", max_norm)

    def init(params: optax.Params) -> GuardedState:
        norm = jnp.zeros((), _norm.dtype_for(params))
        skipped, applied = (jnp.zeros((), jnp.int32) for _ in range(2))
        return GuardedState(norm, skipped, applied, inner.init(widened(params)))

    def update(
        updates: optax.Updates,
        state: Any,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, GuardedState]:
        _checks.wrapper_state("guarded", state, GuardedState)
        if any(map(_step.is_half, jax.tree.leaves(updates))):
            _checks.params_given("guarded with half-precision gradients", params)
        norm, skipped, applied = map(_trees.unboxed, state[:3])
        limit = max_norm(applied) if callable(max_norm) else max_norm
        step = guarded_step(
            inner, updates, state.inner_state, widened(params), limit, extra_args
        )
        steps, _ = landed(
            step.updates, params, updates, applied, seed, extra_args, step.axes
        )
        skipped, applied = _counted(step.live, skipped, applied)
        norm = step.norm.astype(norm.dtype)
        return steps, GuardedState(norm, skipped, applied, step.state)

    return optax.GradientTransformationExtraArgs(init, update)


class GuardedStep(NamedTuple):
    updates: optax.Updates  # Not yet rounded.
    state: optax.OptState
    norm: Array
    live: Array  # False if the step was skipped.
    axes: tuple[Hashable, ...]  # The named axes over which the step communicates.


def guarded_step(
    tx: optax.GradientTransformationExtraArgs,
    grads: optax.Updates,
    state: optax.OptState,
    params: optax.Params | None,
    max_norm: ArrayLike | None,
    extra_args: dict[str, Any],
) -> GuardedStep:
    """One step of `tx`, on a clipped gradient in float32 at least, or none."""
    squares = _part.among(extra_args).squares_for(grads)
    if squares is None:
        squares = _norm.squares(grads, params, extra_args.get("rows"))
    norm, verdict, clipped = _clip(_trees.floats(grads), squares, max_norm)
    clipped = _trees.filled(clipped, grads)

    def step() -> tuple[optax.Updates, optax.OptState]:
        gate = Gate(verdict, clipped, grads)
        result = gate.update(tx, clipped, state, params, **extra_args)
        return gate.choose(state, *result)

    # If `tx` averages over replicas, then one's bad gradient must stop them all.
    if axes := _jaxprs.named_axes(step, (grads, state)):
        verdict = verdict._replace(live=lax.psum(jnp.int32(~verdict.live), axes) == 0)
    return GuardedStep(*step(), norm, verdict.live, axes)


@jax.jit
def _clip(
    grads: optax.Updates, squares: Array, max_norm: ArrayLike | None
) -> tuple[Array, Verdict, optax.Updates]:
    """The norm, the verdict, and the clipped gradient in float32 at least."""
    if max_norm is not None:
        _checks.scalar("max_norm", max_norm)

    def scalars() -> tuple[Array, Verdict]:
        norm = Norm.of(squares)
        factors = () if max_norm is None else norm.clipping(max_norm)
        return norm.size / norm.scale, Verdict(jnp.isfinite(norm.size), factors)

    def clipped(g: Array) -> Array:
        # Zeros, as a solver within another library's `tx` may not take a NaN.
        return jnp.where(verdict.live, verdict.clipped(widened(_trees.value(g))), 0)

    norm, verdict = _xla.fenced(scalars)
    return norm, verdict, jax.tree.map(clipped, grads)


@jax.jit
def _counted(live: Array, skipped: Array, applied: Array) -> tuple[Array, Array]:
    return (
        jnp.where(live, skipped, optax.safe_increment(skipped)),
        jnp.where(live, optax.safe_increment(applied), applied),
    )
