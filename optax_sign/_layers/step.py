"""A training step that updates each scanned layer during the backward pass."""

import numbers
from collections.abc import Callable, Hashable
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from optax_sign import _checks, _norm, _transform, _trees
from optax_sign._guarded import GuardedState, guarded_step
from optax_sign._layers.leaves import Optimizer, rebuilt
from optax_sign._layers.passes import Options, Passes
from optax_sign._layers.sliced import Sliced
from optax_sign._layers.stages import Gradients, Layers
from optax_sign._program import Values


def layerwise_step(
    tx: optax.GradientTransformation,
    loss: Callable[..., Any],
    *,
    max_norm: ArrayLike | None = None,
    has_aux: bool = False,
    micro_batches: int = 1,
    axis_name: Hashable | None = None,
) -> Callable[..., tuple[optax.Params, optax.OptState, Any]]:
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
    inner = _checks.transformation(tx)
    ours = getattr(tx.update, "__self__", None)
    if isinstance(ours, _transform.Optimizer) and "learning_rate" not in ours.hyper:
        raise TypeError(
            "tx is a scale_by_* direction, which would climb the loss. Pass the "
            "optimizer itself."
        )
    if max_norm is not None:
        _checks.hyperparameter("max_norm", max_norm)
        inner = _clipping(inner, max_norm)
    if not isinstance(micro_batches, numbers.Integral) or micro_batches < 1:
        raise ValueError(f"micro_batches must be an int from 1; got {micro_batches!r}.")
    options = Options(has_aux, int(micro_batches), axis_name)

    def step(
        params: optax.Params, state: optax.OptState, *args: Any, **kwargs: Any
    ) -> tuple[optax.Params, optax.OptState, Any]:
        optimizer = Optimizer(inner, params, state)
        weights = {
            i: p for i, p in optimizer.whole.params.items() if _trees.is_float(p)
        }

        def of_weights(weights: Values, /, *args: Any, **kwargs: Any) -> Any:
            return loss(optimizer.params(weights), *args, **kwargs)

        passes = Passes(of_weights, weights, args, kwargs, options)
        squares = grads = None
        if max_norm is not None or _trees.find(state, [GuardedState]):
            squares, grads = _measured(passes, weights)
        sliced = Sliced(optimizer, passes.scans, squares)
        stacks, same_grads = passes.backward(sliced.stepping)
        new = sliced.finish(stacks, grads or same_grads)
        return optimizer.params(new.params), rebuilt(state, new.state), passes.result

    return step


def _measured(passes: Passes, weights: Values) -> tuple[Array, Values]:
    """The squares of the whole gradient, and the gradients outside the stacks."""
    dtype = _norm.dtype_for(weights)

    def measuring(scan: Layers) -> Any:
        def visit(total: Array, n: Array, gradients: Gradients) -> tuple[Array, Any]:
            layer = scan.weights(weights, n)
            grads, more = gradients(layer)
            return total + _norm.squares(grads, layer, dtype=dtype), more

        return visit, jnp.zeros(3, dtype)

    totals, grads = passes.backward(measuring)
    rest = {i: weights[i] for i in grads}
    return sum(totals, _norm.squares(grads, rest, dtype=dtype)), grads


def _clipping(
    tx: optax.GradientTransformationExtraArgs, max_norm: ArrayLike
) -> optax.GradientTransformationExtraArgs:
    """`guarded(tx, max_norm)`, but with the state of `tx`, and so with its rounding."""

    def update(grads: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
        step = guarded_step(tx, grads, state, params, max_norm, extra_args)
        return step.updates, optax.tree.cast_like(step.state, state)

    return optax.GradientTransformationExtraArgs(tx.init, update)
