"""One step of any transformation on a clipped gradient, or none if it is not finite."""

from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from optax_sign._arrays import checks, fences, kinds
from optax_sign._arrays.kernel import Verdict
from optax_sign._arrays.kinds import Tree
from optax_sign._jaxprs import questions
from optax_sign._trees import align, extras, norms
from optax_sign._trees.extras import Extras, Part
from optax_sign._trees.float32 import widened
from optax_sign._trees.gate import Gate


class GuardedStep(NamedTuple):
    updates: Tree  # Not yet rounded.
    state: Tree
    norm: Array
    live: Array  # False if the step was skipped.
    axes: tuple[Hashable, ...]  # The named axes over which the step communicates.


def guarded_step(
    tx: optax.GradientTransformationExtraArgs,
    grads: Tree,
    state: Tree,
    params: Tree,
    max_norm: ArrayLike | None,
    extra_args: Extras,
) -> GuardedStep:
    """`tx` gets the gradient in float32 at least."""
    squares = Part.among(extra_args).squares_for(grads)
    if squares is None:
        squares = norms.squares(grads, params, extra_args.get("rows"))
    norm, verdict, clipped = _clip(align.floats(grads), squares, max_norm)
    clipped = align.filled(clipped, grads)

    def step() -> tuple[Tree, Tree]:
        gate, args = Gate(verdict, clipped, grads), (clipped, state, params)
        return gate.choose(
            state, *extras.offer({extras.GATE: gate}, tx, args, extra_args)
        )

    # If `tx` averages over replicas, then one's bad gradient must stop them all.
    if axes := questions.named_axes(step, (grads, state)):
        verdict = verdict._replace(live=lax.psum(jnp.int32(~verdict.live), axes) == 0)
    return GuardedStep(*step(), norm, verdict.live, axes)


@jax.jit
def _clip(
    grads: Tree, squares: Array, max_norm: ArrayLike | None
) -> tuple[Array, Verdict, Tree]:
    """The norm, the verdict, and the clipped gradient."""
    if max_norm is not None:
        checks.scalar("max_norm", max_norm)

    def scalars() -> tuple[Array, Verdict]:
        norm = norms.Norm.of(squares)
        factors = () if max_norm is None else norm.clipping(max_norm)
        return norm.size / norm.scale, Verdict(jnp.isfinite(norm.size), factors)

    def clipped(g: Array) -> Array:
        # Zeros, as a solver within another library's `tx` may not take a NaN.
        return jnp.where(verdict.live, verdict.clipped(widened(kinds.value(g))), 0)

    norm, verdict = fences.fenced(scalars)
    return norm, verdict, jax.tree.map(clipped, grads)
