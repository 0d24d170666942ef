"""A training step that updates each scanned layer during the backward pass.

The loss is differentiated as usual, but its `scan` has a backward rule of our own,
which steps the stacked weights instead of returning their gradient.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from optax_sign import _checks, _rounding, _storage, _trees, _xla
from optax_sign._step import Leaf, Step
from optax_sign._transform import Optimizer

# It moved after jax 0.7, which also wants an argument that it ignores.
_trace_state = functools.partial(
    (vars(jax.core) | vars(jax.extend.core))["get_opaque_trace_state"], "nnx"
)


def layerwise_step(
    tx: optax.GradientTransformation,
    loss: Callable[..., Any],
    *,
    max_norm: ArrayLike | None = None,
    has_aux: bool = False,
) -> Callable[..., tuple[optax.Params, optax.OptState, Any]]:
    """A whole training step in which only one layer's gradient ever exists.

    It equals `jax.value_and_grad`, `tx.update` and `optax.apply_updates`, to rounding.
    Each layer is recomputed in the backward pass, and its weights and state are stepped
    there. Jit the result and donate its first two arguments, so that this is in place.

    Args:
        tx: One of this library's optimizers, with nothing around it.
        loss: Called as `loss(params, *args, scan=scan)`. It must pass its stacked
            weights, unchanged, to `scan`, which works like `jax.lax.scan`.
        max_norm: Clips as `optax.clip_by_global_norm` before `tx` would. That takes a
            second backward pass.
        has_aux: Whether `loss` returns `(value, aux)`.

    Returns:
        `step(params, state, *args)`, where `state` is from `tx.init(params)`. That
        returns the new parameters, the new state and what `loss` returned.

    Example:
        >>> def loss(params, x, scan=jax.lax.scan):
        ...     return scan(lambda x, w: (x * w, None), x, params)[0]
        >>> tx, params = optax_sign.adamax(0.25), jnp.array([2.0, -3.0])
        >>> step = jax.jit(optax_sign.layerwise_step(tx, loss), donate_argnums=(0, 1))
        >>> params, state, value = step(params, tx.init(params), 1.0)
        >>> print(params.round(4), value)
        [ 2.25 -3.25] -6.0
    """
    optimizer = getattr(getattr(tx, "update", None), "__self__", None)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            "tx must be one of optax_sign's optimizers, with no chain or wrapper "
            "around it. To clip, pass max_norm; for weight decay and schedules, use "
            "the optimizer's own arguments."
        )
    if "learning_rate" not in optimizer.hyper:
        raise TypeError(
            "tx is a scale_by_* direction, which would climb the loss. Pass the "
            "optimizer itself."
        )
    if max_norm is not None:
        _checks.hyperparameter("max_norm", max_norm)

    def step(
        params: optax.Params, state: optax.OptState, *args: Any, **kwargs: Any
    ) -> tuple[optax.Params, optax.OptState, Any]:
        tape = _Tape(Step(optimizer.inputs(state, params)), max_norm)
        treedef = _trees.structure(tape.step.tree)
        given = _trees.aligned("params", params, tape.step.tree)

        def merged(weights: dict[int, Array]) -> optax.Params:
            return treedef.unflatten(weights.get(i, p) for i, p in enumerate(given))

        def forward(token: Array) -> tuple[Any, Any]:
            result = loss(merged(tape.watch(token)), *args, scan=tape.scan, **kwargs)
            is_pair = isinstance(result, tuple | list)
            value = result[0] if is_pair else result
            if is_pair != has_aux or getattr(value, "shape", None) != ():
                raise TypeError(
                    "loss must return a scalar, or (scalar, aux) if has_aux is True."
                )
            return (value, tape.token), result

        (value, token), backward, result = jax.vjp(
            forward, jnp.float32(0), has_aux=True
        )
        tape.play(lambda: backward((jnp.ones_like(value), token)))
        weights, stored = {}, [leaf.stored for leaf in tape.step.leaves]
        for i, new in tape.stepped.items():
            weights[i], stored[i] = new
        return merged(weights), tape.step.state(stored), result

    return step


class _Tape:
    """What one trace of the loss did with the parameters, and what became of them.

    A token runs through `watch` and every `scan` to the loss's output, so that JAX
    calls each of their backward rules, needed or not. The rules leave their results
    here, by the number of the leaf. That is sound as they run in the step's own trace.
    """

    def __init__(self, step: Step, max_norm: ArrayLike | None) -> None:
        self.step, self.max_norm = step, max_norm
        self.leaves = {
            i: leaf
            for i, leaf in enumerate(step.leaves)
            if _storage.is_trained(leaf.stored)
        }
        for leaf in self.leaves.values():
            step.check(leaf, leaf.p)
        self.stacked: set[int] = set()
        self.playing = False
        self.grads: dict[int, Array] = {}  # Of all but what `scan` steps.
        self.measuring = max_norm is not None  # A first pass takes only the norm.
        self.squares: list[Array] = []
        self.clip: Array | None = None
        self.stepped: dict[int, tuple[Array, Any]] = {}  # New weights, and their state.

    def watch(self, token: Array) -> dict[int, Array]:
        """The trained weights, whose gradients will go to `grads`."""

        def forward(token: Array) -> Any:
            return token, {i: leaf.p for i, leaf in self.leaves.items()}

        def backward(_: None, cotangents: Any) -> tuple[None]:
            grads = cotangents[1].items()
            self.grads = {i: g for i, g in grads if not isinstance(g, SymbolicZero)}
            return (None,)

        source = jax.custom_vjp(forward)
        source.defvjp(lambda x: (forward(x.value), None), backward, symbolic_zeros=True)
        self.token, self.watched = source(token)
        self.trace = _trace_state()
        return self.watched

    def scan(
        self,
        f: Callable[[Any, Any], Any],
        init: Any,
        xs: Any = None,
        length: int | None = None,
        reverse: bool = False,
        unroll: int | bool = 1,
    ) -> tuple[Any, Any]:
        """`lax.scan`, which takes over the leaves of `xs` that are parameters."""
        xs, treedef = jax.tree.flatten(xs)
        numbers = self._claim(xs)
        own = {i: self.leaves[i] for i in numbers if i is not None}
        others = [x if i is None else None for i, x in zip(numbers, xs, strict=True)]
        stacks = {i: leaf.p for i, leaf in own.items()}

        def layer(carry: Any, others: list[Any], weights: dict[int, Array]) -> Any:
            pairs = zip(numbers, others, strict=True)
            leaves = [x if i is None else weights[i] for i, x in pairs]
            return f(carry, jax.tree.unflatten(treedef, leaves))

        first = jax.tree.map(lambda x: x[0], (others, stacks))
        traced, (carry, _) = jax.make_jaxpr(layer, return_shape=True)(init, *first)
        if any(isinstance(v.aval, jax.ref.AbstractRef) for v in traced.jaxpr.constvars):
            raise ValueError(
                "The layer closes over a ref, but runs twice. Pass keys in xs, and "
                "return statistics in the carry or the outputs."
            )
        init = jax.tree.map(_promoted, init, carry)
        # What the layer closes over may be trained too, so it must become an argument.
        layer, closed = jax.closure_convert(layer, init, *first)

        def forward(token: Array, init: Any, others: Any, closed: Any) -> Any:
            def body(carry: Any, x: Any) -> Any:
                new, y = layer(carry, *x, *closed)
                return new, (carry, y)

            carry, (inputs, ys) = lax.scan(
                body, init, (others, stacks), length, reverse, unroll
            )
            return (token, carry, ys), (inputs, others, closed)

        def backward(residuals: Any, cotangents: Any) -> Any:
            if not self.playing:
                raise ValueError(_NOT_AT_THE_TOP)
            d_token, *d_outputs = cotangents
            return d_token, *self._backward(layer, own, residuals, d_outputs, reverse)

        run = jax.custom_vjp(lambda *args: forward(*args)[0])
        run.defvjp(forward, backward)
        self.token, carry, ys = run(self.token, init, others, closed)
        return carry, ys

    def _claim(self, xs: list[Any]) -> list[int | None]:
        """The number of each of `xs` that is a parameter."""
        if _trace_state() != self.trace:
            raise ValueError(_NOT_AT_THE_TOP)
        by_identity = {id(p): i for i, p in self.watched.items()}
        numbers = [by_identity.get(id(x)) for x in xs]
        if all(i is None for i in numbers):
            raise ValueError(
                "scan got none of the parameters as they are. Pass it the stacked "
                "weights unchanged, and cast or reshape them inside the layer. For any "
                "other loop, use jax.lax.scan."
            )
        for i in (i for i in numbers if i is not None):
            if i in self.stacked:
                raise ValueError(
                    f"params{self.leaves[i].name} is scanned twice, so no layer has "
                    "its whole gradient. Use jax.lax.scan for shared layers."
                )
            if any(jax.typeof(self.leaves[i].stored[0]).sharding.spec[:1]):
                raise ValueError(
                    f"The state of params{self.leaves[i].name} is sharded over its "
                    "layers. Shard another axis."
                )
            self.stacked.add(i)
        return numbers

    def play(self, backward: Callable[[], Any]) -> None:
        """Runs the backward pass, twice if it clips, and steps every leaf."""
        if not self.stacked:
            raise ValueError(
                "loss never called the scan that it was given. Take a `scan` argument, "
                "and call it in place of jax.lax.scan."
            )
        self.playing = True
        backward()
        grads = self.grads
        if outside := self.stacked & grads.keys():
            raise ValueError(
                f"params{self.leaves[min(outside)].name} is also used outside the scan "
                "that steps it, where its gradient would be lost. Move that use into "
                "the layer, which can return a value per layer, or use weight_decay."
            )
        if self.max_norm is not None:
            norm = jnp.sqrt(sum(self.squares, _squares(grads)))
            self.measuring, self.clip = False, jnp.minimum(1, self.max_norm / norm)
            backward()
        rest = {i: leaf for i, leaf in self.leaves.items() if i not in self.stacked}
        unused = {i: jnp.zeros_like(rest[i].p) for i in rest.keys() - grads.keys()}
        self.stepped |= self._apply(rest, grads | unused)

    def _backward(
        self,
        layer: Callable[..., Any],
        own: dict[int, Leaf],
        residuals: Any,
        d_outputs: Any,
        reverse: bool,
    ) -> tuple[Any, Any, Any]:
        """Steps or measures the layers, last first. Returns the other cotangents."""
        (inputs, others, closed), (d_carry, d_ys) = residuals, _floats(d_outputs)
        for leaf in own.values():
            self.step.kernel(leaf, leaf.p)  # Its scalars belong outside the loop.

        def body(loop: Any, x: Any) -> Any:
            d_carry, d_closed, stacks = loop
            n, carry, others, d_y = x
            # Without the fence XLA would read the stacks late, and so copy them.
            slices = _xla.fenced(lambda: jax.tree.map(lambda x: x[n], stacks))
            args = carry, others, {i: p for i, (p, _) in slices.items()}, *closed
            _, pull = jax.vjp(
                lambda x: _floats(layer(*_filled(x, args))), _floats(args)
            )
            ((d_carry, d_others, grads, *d_more),) = pull((d_carry, d_y))
            d_closed = jax.tree.map(jnp.add, d_closed, d_more)
            if self.measuring:
                return (d_carry, d_closed, stacks), (d_others, _squares(grads))
            parts = {}
            for i, (p, stored) in slices.items():
                first = own[i].first + n.astype(jnp.uint32) * _rounding.uint32(p.size)
                parts[i] = own[i]._replace(p=p, stored=stored, first=first)
            stacks = jax.tree.map(
                lambda x, new: lax.dynamic_update_index_in_dim(x, new, n, 0),
                stacks,
                self._apply(parts, grads),
            )
            return (d_carry, d_closed, stacks), (d_others, None)

        stacks = {i: (leaf.p, leaf.stored) for i, leaf in own.items()}
        d_closed = jax.tree.map(jnp.zeros_like, _floats(list(closed)))
        xs = jnp.arange(jax.tree.leaves(stacks)[0].shape[0]), inputs, others, d_ys
        (d_carry, d_closed, stacks), (d_others, squares) = lax.scan(
            body, (d_carry, d_closed, stacks), xs, reverse=not reverse
        )
        if self.measuring:
            self.squares.append(squares.sum())
        else:
            self.stepped |= stacks
        return d_carry, d_others, d_closed

    def _apply(
        self, leaves: dict[int, Leaf], grads: dict[int, Array]
    ) -> dict[int, tuple[Array, Any]]:
        pairs = {i: (leaf, self._clipped(grads[i])) for i, leaf in leaves.items()}
        return {
            i: (optax.apply_updates(leaves[i].p, update), stored)
            for i, (update, stored) in self.step.dense(pairs).items()
        }

    def _clipped(self, g: Array) -> Array:
        if self.clip is None:
            return g
        wide = _checks.widest(g.dtype, self.clip.dtype)
        return (g.astype(wide) * self.clip.astype(wide)).astype(g.dtype)


_NOT_AT_THE_TOP = (
    "scan was called inside a jit, vmap, grad, checkpoint or loop within loss. Call it "
    "from loss itself, and move that transformation into the layer."
)


def _promoted(x: Any, like: Any) -> Any:
    """As in `lax.scan`, a Python number in the first carry takes the layer's dtype."""
    x = jnp.asarray(x)
    return x.astype(like.dtype) if x.weak_type and x.dtype != like.dtype else x


def _floats(tree: Any) -> Any:
    """`tree`, with None for the leaves that have no derivative."""
    return jax.tree.map(
        lambda x: x if jnp.issubdtype(x.dtype, jnp.inexact) else None, tree
    )


def _filled(floats: Any, tree: Any) -> Any:
    """The inverse of `_floats`."""
    return jax.tree.map(
        lambda x, y: y if x is None else x, floats, tree, is_leaf=lambda x: x is None
    )


def _squares(grads: dict[int, Array]) -> Array:
    return sum(
        (jnp.sum(abs(g).astype(jnp.float32) ** 2) for g in grads.values()),
        jnp.float32(0),
    )
