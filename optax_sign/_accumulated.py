"""Steps on the mean of several gradients."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from optax_sign import _checks, _gate, _jaxprs, _step, _storage, _trees
from optax_sign._float32 import landed, widened

_MEAN = _storage.MOMENTUM["full"]  # It is stored as a momentum is.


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
    mean: optax.Updates
    inner_state: optax.OptState


def accumulated(
    tx: optax.GradientTransformation,
    every: ArrayLike | Callable[[Array], ArrayLike],
    *,
    seed: ArrayLike = 0,
) -> optax.GradientTransformationExtraArgs:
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
    inner, seed = _checks.transformation(tx), _checks.seed(seed)
    if not callable(every):
        _checks.hyperparameter("every", every)

    def init(params: optax.Params) -> AccumulatedState:
        pending, steps = (jnp.zeros((), jnp.int32) for _ in range(2))
        zeros = [
            None if p is None else _MEAN.zeros(f"params{name}", _trees.value(p))[0]
            for name, p in _trees.named(params).items()
        ]
        mean = _trees.structure(params).unflatten(zeros)
        return AccumulatedState(pending, steps, mean, inner.init(widened(params)))

    def update(
        updates: optax.Updates,
        state: Any,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, AccumulatedState]:
        _checks.wrapper_state("accumulated", state, AccumulatedState)
        if any(map(_step.is_half, jax.tree.leaves(updates))):
            _checks.params_given("accumulated with half-precision gradients", params)
        if jax.tree.leaves(extra_args.get("rows")):
            raise ValueError(
                "accumulated does not take rows, as its mean is dense. Concatenate the "
                "ids and gradients of your micro-batches, and step tx once on those."
            )
        pending, steps = map(_trees.unboxed, state[:2])
        grads = _trees.aligned("updates", updates, state.mean)
        limit = every(steps) if callable(every) else every
        mean, pending, next_steps, is_due = _add(
            state.mean, grads, pending, steps, limit, _checks.enabled()
        )
        params = jax.tree.map(_trees.value, params)  # A branch may not take a ref.
        weights = _trees.aligned("params", params, mean)
        leaves = list(map(_Leaf, _trees.aligned("state", mean, mean), grads, weights))

        def tree(fn: Callable[[_Leaf], Any]) -> Any:
            return _trees.structure(mean).unflatten(map(fn, leaves))

        def run() -> tuple[optax.Updates, optax.OptState]:
            args = tree(_Leaf.gradient), state.inner_state, widened(params)
            return inner.update(*args, **extra_args)

        def step() -> tuple[optax.Updates, optax.OptState]:
            result, inner_state = run()
            result = _trees.aligned("updates", result, mean)
            result = _trees.structure(mean).unflatten(
                map(_Leaf.unless_frozen, leaves, result)
            )
            if params is not None:
                axes = _jaxprs.named_axes(run, (updates, state))
                result, _ = landed(
                    result, params, tree(_Leaf.as_given), steps, seed, extra_args, axes
                )
            return result, inner_state

        if _trees.is_traced(is_due):
            zeros = _jaxprs.zeros_for(step)
            result, inner_state = lax.cond(
                is_due, step, lambda: _waiting(zeros(), state.inner_state)
            )
        elif is_due:
            result, inner_state = step()
        else:
            result, inner_state = tree(_Leaf.zeros), state.inner_state
        return result, AccumulatedState(pending, next_steps, mean, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


class _Leaf(NamedTuple):
    """One parameter's mean, its last gradient, and itself. Each may be None."""

    mean: Any
    g: Any
    p: Any

    def gradient(self) -> Any:
        return self.mean if _trees.is_float(self.mean) else self.g

    def as_given(self) -> Any:
        """The mean in the gradient's dtype. The gradient itself is gone by the step."""
        g = _trees.value(self.g)
        return None if _trees.is_absent(g) else self.mean.astype(g.dtype)

    def unless_frozen(self, update: Any) -> Any:
        """A leaf that got nothing but None stays, where a mean of 0 would decay it."""
        if _trees.is_absent(self.g) and _trees.is_float(self.mean):
            return jnp.where(jnp.any(self.mean != 0), update, 0)
        return update

    def zeros(self) -> Any:
        if not _trees.is_float(self.mean):
            return None if self.mean is None else _step.no_update(self.p, self.mean)
        given = [_trees.value(x) for x in (self.g, self.p) if x is not None]
        dtype = _step.update_dtype(*given or [self.mean])
        return jnp.zeros_like(self.mean, jax.dtypes.canonicalize_dtype(dtype))


def _waiting(zeros: tuple[Any, Any], state: optax.OptState) -> tuple[Any, Any]:
    """No updates and the old `state`, but of the very types that a step gives."""

    def old(like: Array, x: Array) -> Array:
        is_key = like.dtype == jax.dtypes.float0
        return x if is_key else _gate.select(False, like, x)

    new, treedef = jax.tree.flatten(zeros[1])
    return zeros[0], jax.tree.unflatten(treedef, map(old, new, jax.tree.leaves(state)))


@functools.partial(jax.jit, static_argnames="checking")
def _add(
    mean: Any,
    grads: list[Any],
    pending: Array,
    steps: Array,
    every: Any,
    checking: bool,
) -> tuple[Any, Array, Array, Array]:
    """The new mean, the two counts, and whether a step is due."""
    _checks.scalar("every", every)
    n, means = pending + 1, []
    for (name, m), g in zip(_trees.named(mean).items(), grads, strict=True):
        m, g = _trees.value(m), _trees.value(g)
        if _trees.is_float(m):
            _checks.uncast(f"state.mean{name}", m)
            share = 1 / n.astype(m.real.dtype)
            # It is cleared only now, so that no step has to wait for that.
            m = jnp.where(pending == 0, 0, (1 - share).astype(m.dtype) * m)
            if not _trees.is_absent(g):
                _checks.like(f"updates{name}", g, "its parameter", m)
                m += share.astype(m.dtype) * _step.sharded_like(m, g).astype(m.dtype)
        elif not _trees.is_absent(g):
            _checks.untrained(name)
        means.append(m)
    is_due = n >= jnp.asarray(every).astype(n.dtype).reshape(())
    steps = jnp.where(is_due, optax.safe_increment(steps), steps)
    return (
        _trees.structure(mean).unflatten(means),
        jnp.where(is_due, 0, n),
        steps,
        is_due,
    )
