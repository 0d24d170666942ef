"""A training step that updates each scanned layer during the backward pass."""

import numbers
from collections.abc import Callable, Hashable
from typing import Any, Concatenate

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from optax_sign._arrays import checks, kinds
from optax_sign._arrays.kinds import Tree
from optax_sign._jaxprs.questions import Values
from optax_sign._layers.leaves import Optimizer, rebuilt
from optax_sign._layers.passes import Options, Passes
from optax_sign._layers.sliced import Sliced
from optax_sign._layers.stages import Gradients, Layers, Visit
from optax_sign._public.guarded import GuardedState
from optax_sign._public.types import LayerwiseStep
from optax_sign._trees import align, norms
from optax_sign._trees.guard import guarded_step
from optax_sign._trees.lift import Direction


def layerwise_step[Params, **Args, Result](
    tx: optax.GradientTransformation,
    loss: Callable[Concatenate[Params, Args], Result],
    *,
    max_norm: ArrayLike | None = None,
    has_aux: bool = False,
    micro_batches: int = 1,
    axis_name: Hashable | None = None,
) -> LayerwiseStep[Params, Args, Result]:
    """A whole training step in which only one layer's gradient ever exists.

    It equals `jax.value_and_grad`, `tx.update` and `optax.apply_updates`, to rounding.
    It finds the scans in `loss` that run over stacked weights, recomputes each layer in
    the backward pass, and steps the layer's weights and state there. Jit the result and
    donate its first two arguments, so that this is in place.

    Args:
        tx: A transformation that treats each layer alone, or `guarded` around one.
            That takes a second backward pass.
        loss: Called as `loss(params, *args, **kwargs)`.
        max_norm: Clips and skips as `guarded` does, with no state to show it.
        has_aux: Whether `loss` returns `(value, aux)`.
        micro_batches: Splits the first axis of each array in the batch, which is the
            first of `args`, and steps on the mean of the parts' losses. Part `i` gets
            `fold_in(key, i)` for each key among the other arguments. With more than
            one part, `aux` has a new first axis for them.
        axis_name: The axis of a `pmap`, `vmap` or `shard_map`, or a tuple of them, over
            which to average each gradient.

    Returns:
        `step(params, state, *args, **kwargs)`, where `state` is from `tx.init(params)`.
        That returns the new parameters, the new state and what `loss` returned.

    Example:
        >>> def loss(params, x):
        ...     return jax.lax.scan(lambda x, w: (x * w, None), x, params)[0]
        >>> tx, params = optax_sign.adamax(0.25), jnp.array([2.0, -3.0])
        >>> step = jax.jit(optax_sign.layerwise_step(tx, loss), donate_argnums=(0, 1))
        >>> params, state, value = step(params, tx.init(params), 1.0)
        >>> print(params.round(4), value)
        [ 2.25 -3.25] -6.0
    """
    inner = checks.transformation(tx)
    if isinstance(tx, Direction):
        raise TypeError(
            "tx is a scale_by_* direction, which would climb the loss. Pass the "
            "optimizer itself."
        )
    if max_norm is not None:
        checks.hyperparameter("max_norm", max_norm)
        inner = _clipping(inner, max_norm)
    if not isinstance(micro_batches, numbers.Integral) or micro_batches < 1:
        raise ValueError(f"micro_batches must be an int from 1; got {micro_batches!r}.")
    options = Options(has_aux, int(micro_batches), axis_name)

    def step[State](
        params: Params, state: State, *args: Any, **kwargs: Any
    ) -> tuple[Params, State, Result]:
        optimizer = Optimizer(inner, params, state)
        weights = {i: p for i, p in optimizer.whole.params.items() if kinds.is_float(p)}

        def of_weights(weights: Values, /, *args: Any, **kwargs: Any) -> Result:
            return loss(optimizer.params(weights), *args, **kwargs)

        passes = Passes(of_weights, weights, args, kwargs, options)
        squares = grads = None
        if max_norm is not None or align.find(state, [GuardedState]):
            squares, grads = _measured(passes, weights)
        sliced = Sliced(optimizer, passes.scans, squares)
        stacks, same_grads = passes.backward(sliced.stepping)
        new = sliced.finish(stacks, grads or same_grads)
        return optimizer.params(new.params), rebuilt(state, new.state), passes.result

    return step


def _measured(passes: Passes, weights: Values) -> tuple[Array, Values]:
    """The squares of the whole gradient, and the gradients outside the stacks."""
    dtype = norms.dtype_for(weights)

    def measuring(scan: Layers) -> tuple[Visit[Array], Array]:
        def visit(total: Array, n: Array, gradients: Gradients) -> tuple[Array, Values]:
            layer = scan.weights(weights, n)
            grads, more = gradients(layer)
            return total + norms.squares(grads, layer, dtype=dtype), more

        return visit, jnp.zeros(3, dtype)

    totals, grads = passes.backward(measuring)
    rest = {i: weights[i] for i in grads}
    return sum(totals, norms.squares(grads, rest, dtype=dtype)), grads


def _clipping(
    tx: optax.GradientTransformationExtraArgs, max_norm: ArrayLike
) -> optax.GradientTransformationExtraArgs:
    """`guarded(tx, max_norm)`, but with the state of `tx`, and so with its rounding."""

    def update(
        updates: Tree, state: Tree, params: Tree = None, **extra_args: Any
    ) -> Tree:
        step = guarded_step(tx, updates, state, params, max_norm, extra_args)
        return step.updates, optax.tree.cast_like(step.state, state)

    return optax.GradientTransformationExtraArgs(tx.init, update)
