"""Clipping by the global norm, and skipping a gradient that is not finite."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from optax_sign._arrays import checks
from optax_sign._arrays.kinds import Tree
from optax_sign._public.types import Transformation
from optax_sign._trees import align, norms
from optax_sign._trees.float32 import has_half, landed, widened
from optax_sign._trees.guard import guarded_step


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
    inner_state: Tree


def guarded(
    tx: optax.GradientTransformation | optax.MultiSteps,
    max_norm: optax.ScalarOrSchedule | None = None,
    *,
    seed: ArrayLike = 0,
) -> Transformation[GuardedState]:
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
    inner, seed = checks.transformation(tx), checks.seed(seed)
    if max_norm is not None and not callable(max_norm):
        checks.hyperparameter("max_norm", max_norm)

    def init(params: Tree) -> GuardedState:
        norm = jnp.zeros((), norms.dtype_for(params))
        skipped, applied = (jnp.zeros((), jnp.int32) for _ in range(2))
        return GuardedState(norm, skipped, applied, inner.init(widened(params)))

    def update(
        updates: Tree,
        state: GuardedState,
        params: Tree = None,
        **extra_args: Any,
    ) -> tuple[Tree, GuardedState]:
        checks.wrapper_state("guarded", state, GuardedState)
        if has_half(updates):
            checks.params_given("guarded with half-precision gradients", params)
        norm, skipped, applied = map(align.unboxed, state[:3])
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

    return Transformation(init, update)


@jax.jit
def _counted(live: Array, skipped: Array, applied: Array) -> tuple[Array, Array]:
    return (
        jnp.where(live, skipped, optax.safe_increment(skipped)),
        jnp.where(live, optax.safe_increment(applied), applied),
    )
