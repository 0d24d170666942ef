"""Runs a transformation in float32, for the sake of half-precision weights."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from optax_sign._arrays import checks
from optax_sign._arrays.kinds import Tree
from optax_sign._jaxprs import questions
from optax_sign._public.types import Transformation
from optax_sign._trees import extras
from optax_sign._trees.float32 import has_half, landed, widened


class RoundingState(NamedTuple):
    count: Array  # type: ignore[assignment]


class InFloat32State(NamedTuple):
    """The state of `in_float32`: its own count, and the state of `tx`."""

    # Not `count`, so that `optax.tree.get(state, "count")` still finds just one.
    roundings: Array
    inner_state: Tree


def in_float32(
    tx: optax.GradientTransformation | optax.MultiSteps, *, seed: ArrayLike = 0
) -> Transformation[InFloat32State]:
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
    inner, seed = checks.transformation(tx), checks.seed(seed)

    def init(params: Tree) -> InFloat32State:
        return InFloat32State(jnp.zeros((), jnp.int32), inner.init(widened(params)))

    def update(
        updates: Tree,
        state: InFloat32State,
        params: Tree = None,
        **extra_args: Any,
    ) -> tuple[Tree, InFloat32State]:
        checks.params_given("in_float32", params)
        checks.wrapper_state("in_float32", state, InFloat32State)
        wide_grads, wide_params = widened((updates, params))
        args = wide_grads, state.inner_state, wide_params
        hints = {extras.ON_THE_FLY: extras.OnTheFly()} if has_half(updates) else {}
        passed = extras.passed_on(extra_args, updates, wide_grads)
        step = functools.partial(extras.offer, hints, inner, args, passed)
        steps, inner_state = step()
        axes = questions.named_axes(step, (updates, state)) if has_half(params) else ()
        steps, count = landed(
            steps, params, updates, state.roundings, seed, extra_args, axes
        )
        return steps, InFloat32State(count, inner_state)

    return Transformation(init, update)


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
    seed = checks.seed(seed)

    def init(params: Tree) -> Tree:
        return RoundingState(jnp.zeros((), jnp.int32))

    def update(
        updates: Tree,
        state: Tree,
        params: Tree = None,
        **extra_args: Any,
    ) -> tuple[Tree, Tree]:
        checks.params_given("round_stochastically", params)
        steps, count = landed(updates, params, updates, state.count, seed, extra_args)
        return steps, RoundingState(count)

    return optax.GradientTransformationExtraArgs(init, update)
