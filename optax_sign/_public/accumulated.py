"""Steps on the mean of several gradients."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from optax_sign._arrays import checks, kinds, sharding
from optax_sign._arrays.formats import FULL
from optax_sign._arrays.kinds import Leaf, Tree
from optax_sign._jaxprs import questions
from optax_sign._public.types import Transformation
from optax_sign._trees import align, states
from optax_sign._trees.float32 import has_half, landed, widened
from optax_sign._trees.states import Slot


class AccumulatedState(NamedTuple):
    """The state of `accumulated`.

    Attributes:
        pending: The number of gradients since `tx` last stepped.
        steps: The number of times that it did.
        mean: The mean of the pending gradients. With none, that of the last step.
        inner_state: The state of `tx`.
    """

    pending: Array
    steps: Array
    mean: Tree
    inner_state: Tree


def accumulated(
    tx: optax.GradientTransformation,
    every: ArrayLike | Callable[[Array], ArrayLike],
    *,
    seed: ArrayLike = 0,
) -> Transformation[AccumulatedState]:
    """Averages `every` gradients in float32, and then steps `tx` once.

    The updates in between are zeros. Like `in_float32`, this runs `tx` in float32 and
    rounds its update once, stochastically, so put it outermost. Around `guarded`, a bad
    gradient costs the one step that it is part of.

    Args:
        tx: A transformation. It gets the extra arguments of the call that steps it.
        every: A whole number from 1, or a schedule of the number of steps of `tx`.
        seed: As in `in_float32`.

    Example:
        >>> tx, params = optax_sign.accumulated(optax.sgd(1.0), 2), jnp.zeros(1)
        >>> first, state = tx.update(jnp.array([1.0]), tx.init(params), params)
        >>> second, state = tx.update(jnp.array([4.0]), state, params)
        >>> print(first, second)
        [0.] [-2.5]
    """
    inner, seed = checks.transformation(tx), checks.seed(seed)
    if not callable(every):
        checks.hyperparameter("every", every)

    def init(params: Tree) -> AccumulatedState:
        pending, steps = (jnp.zeros((), jnp.int32) for _ in range(2))
        zeros = [
            None if p is None else states.zeros(FULL, f"params{name}", kinds.value(p))
            for name, p in align.named(params).items()
        ]
        mean = align.like(params, zeros)
        return AccumulatedState(pending, steps, mean, inner.init(widened(params)))

    def update(
        updates: Tree,
        state: AccumulatedState,
        params: Tree = None,
        **extra_args: Any,
    ) -> tuple[Tree, AccumulatedState]:
        checks.wrapper_state("accumulated", state, AccumulatedState)
        if has_half(updates):
            checks.params_given("accumulated with half-precision gradients", params)
        if jax.tree.leaves(extra_args.get("rows")):
            raise ValueError(
                "accumulated does not take rows, as its mean is dense. Concatenate the "
                "ids and gradients of your micro-batches, and step tx once on those."
            )
        pending, steps = map(align.unboxed, state[:2])
        grads = align.aligned("updates", updates, state.mean)
        limit = every(steps) if callable(every) else every
        mean, pending, next_steps, is_due = _add(
            state.mean, grads, pending, steps, limit
        )
        params = jax.tree.map(kinds.value, params)  # A branch may not take a ref.
        weights = align.aligned("params", params, mean)
        leaves = list(map(_Leaf, align.aligned("state", mean, mean), grads, weights))

        def tree(fn: Callable[[_Leaf], Leaf]) -> Tree:
            return align.like(mean, map(fn, leaves))

        def run() -> tuple[Tree, Tree]:
            args = tree(_Leaf.gradient), state.inner_state, widened(params)
            return inner.update(*args, **extra_args)

        def step() -> tuple[Tree, Tree]:
            result, inner_state = run()
            result = align.aligned("updates", result, mean)
            result = align.like(mean, map(_Leaf.unless_frozen, leaves, result))
            if params is not None:
                axes = questions.named_axes(run, (updates, state))
                result, _ = landed(
                    result, params, tree(_Leaf.as_given), steps, seed, extra_args, axes
                )
            return result, inner_state

        if kinds.is_traced(is_due):
            zeros = questions.zeros_for(step)
            result, inner_state = lax.cond(
                is_due, step, lambda: _waiting(zeros(), state.inner_state)
            )
        elif is_due:
            result, inner_state = step()
        else:
            result, inner_state = tree(_Leaf.zeros), state.inner_state
        return result, AccumulatedState(pending, next_steps, mean, inner_state)

    return Transformation(init, update)


class _Leaf(NamedTuple):
    """One parameter's mean, its last gradient, and itself. Each may be None."""

    mean: Leaf
    g: Leaf
    p: Leaf

    def gradient(self) -> Leaf:
        return self.mean if kinds.is_float(self.mean) else self.g

    def as_given(self) -> Leaf:
        """The mean in the gradient's dtype. The gradient itself is gone by the step."""
        g = kinds.value(self.g)
        return None if kinds.is_absent(g) else self.mean.astype(jax.typeof(g).dtype)

    def unless_frozen(self, update: Leaf) -> Leaf:
        """A leaf that got nothing but None stays, where a mean of 0 would decay it."""
        if kinds.is_absent(self.g) and kinds.is_float(self.mean):
            return jnp.where(jnp.any(self.mean != 0), update, 0)
        return update

    def zeros(self) -> Leaf:
        if not kinds.is_float(self.mean):
            return Slot.read("", [self.mean]).no_update(self.p)
        given = [kinds.value(x) for x in (self.g, self.p) if x is not None]
        dtype = kinds.update_dtype(*given or [self.mean])
        return jnp.zeros_like(self.mean, jax.dtypes.canonicalize_dtype(dtype))


def _waiting(zeros: tuple[Tree, Tree], state: Tree) -> tuple[Tree, Tree]:
    """No updates and the old `state`, but of the very types that a step gives."""

    def old(like: Array, x: Array) -> Array:
        is_key = like.dtype == jax.dtypes.float0
        return x if is_key else sharding.select(False, like, x)

    new, treedef = jax.tree.flatten(zeros[1])
    return zeros[0], jax.tree.unflatten(treedef, map(old, new, jax.tree.leaves(state)))


@checks.jit
def _add(
    mean: Tree,
    grads: list[Leaf],
    pending: Array,
    steps: Array,
    every: ArrayLike,
) -> tuple[Tree, Array, Array, Array]:
    """The new mean, the two counts, and whether a step is due."""
    checks.scalar("every", every)
    n, means = pending + 1, []
    for (name, m), g in zip(align.named(mean).items(), grads, strict=True):
        m, g = kinds.value(m), kinds.value(g)
        if kinds.is_float(m):
            checks.uncast(f"state.mean{name}", m)
            share = 1 / n.astype(m.real.dtype)
            # It is cleared only now, so that no step has to wait for that.
            m = jnp.where(pending == 0, 0, (1 - share).astype(m.dtype) * m)
            if not kinds.is_absent(g):
                checks.like(f"updates{name}", g, "its parameter", m)
                m += share.astype(m.dtype) * sharding.like(m, g).astype(m.dtype)
        elif not kinds.is_absent(g):
            checks.untrained(name)
        means.append(m)
    is_due = n >= jnp.asarray(every).astype(n.dtype).reshape(())
    steps = jnp.where(is_due, optax.safe_increment(steps), steps)
    return align.like(mean, means), jnp.where(is_due, 0, n), steps, is_due
