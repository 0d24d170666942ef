"""A loss's forward pass, and backward passes that hand over one layer at a time."""

import dataclasses
import numbers
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import PyTreeDef, keystr

from optax_sign._arrays import kinds, sharding
from optax_sign._arrays.kinds import Tree
from optax_sign._jaxprs import questions
from optax_sign._jaxprs.program import Program, trace
from optax_sign._jaxprs.questions import Values
from optax_sign._layers import batches
from optax_sign._layers.batches import Batches
from optax_sign._layers.plan import plan
from optax_sign._layers.stages import Gradients, Layers, Segment, Visit


class Options(NamedTuple):
    has_aux: bool
    micro_batches: int
    axis_name: Hashable | None


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Static:
    """A leaf of `aux` that a jaxpr cannot hold, such as a string."""

    value: object


def _is_numeric(x: object) -> bool:
    return isinstance(x, (*kinds.ARRAY, numbers.Number))


class Passes:
    """Making it runs `loss(weights, *args, **kwargs)`. `result` is what that gave."""

    def __init__(
        self,
        loss: Callable[..., Tree],
        weights: Values,
        args: Tree,
        kwargs: Tree,
        options: Options,
    ) -> None:
        self.weights, self.axis_name = weights.keys(), options.axis_name
        size = options.micro_batches
        program, treedef, split = _traced(loss, weights, args, kwargs, options)
        stages, last = plan(program, weights.keys(), Batches(size, split.keys()))
        self.scans = [stage for stage in stages if isinstance(stage, Layers)]
        self.values = program.constants | weights | split
        self.saved: list[tuple[Segment | Layers, Any]] = []
        active = {*weights}  # What has a derivative by the weights.
        for stage in stages:
            results, more, saved = stage.forward(self.values, active)
            self.values |= results
            active |= more
            self.saved.append((stage, saved))

        value, self.zero = program.outputs[0], questions.zeros(program.types[0])
        seed = lax.broadcast(self.zero + 1 / size, [size] if size > 1 else [])
        self.cotangents, results = last.both_ways(self.values, active, {value: seed})
        if size > 1:
            outputs = [results[value].mean(), *map(results.get, program.outputs[1:])]
        else:
            outputs = list(map(results.get, program.outputs))
        self.result = jax.tree.map(
            lambda x: x.value if isinstance(x, _Static) else x,
            jax.tree.unflatten(treedef, outputs),
            is_leaf=lambda x: isinstance(x, _Static),
        )

    def backward[T](
        self, visitor: Callable[[Layers], tuple[Visit[T], T]]
    ) -> tuple[list[T], Values]:
        """What came of each scan's visits, and the gradients of the other weights."""
        cotangents, visited = dict(self.cotangents), []
        for stage, saved in reversed(self.saved):
            new: Iterable[tuple[int, Array]]
            if isinstance(stage, Layers):
                visit, start = visitor(stage)
                end, new = stage.backward(
                    saved, cotangents, self._averaging(visit), start
                )
                visited.append(end)
            else:
                new = stage.backward(self.values, saved, cotangents).items()
            for v, d in new:
                cotangents[v] = cotangents[v] + d if v in cotangents else d
        return visited, self._averaged(
            {i: cotangents[i] for i in self.weights if i in cotangents}
        )

    def _averaging[T](self, visit: Visit[T]) -> Visit[T]:
        def averaging(loop: T, n: Array, gradients: Gradients) -> tuple[T, Values]:
            def averaged(weights: Values) -> tuple[Values, Values]:
                grads, more = gradients(weights)
                return self._averaged(grads), more

            return visit(loop, n, averaged)

        return averaging

    def _averaged(self, grads: Values) -> Values:
        """The gradients of the mean of the losses along `axis_name`."""
        names = self.axis_name
        for name in (
            () if names is None else names if isinstance(names, tuple) else [names]
        ):
            grads = {i: self._mean(name, self.values[i], g) for i, g in grads.items()}
        return grads

    def _mean(self, name: Hashable, weight: Array, g: Array) -> Array:
        # Where JAX knows what varies along the axis, it has summed over the losses.
        if name in sharding.varying_axes(self.zero):
            return g / lax.axis_size(name)
        return g if name in sharding.varying_axes(weight) else lax.pmean(g, name)


def _traced(
    loss: Callable[..., Tree],
    weights: Values,
    args: Tree,
    kwargs: Tree,
    options: Options,
) -> tuple[Program, PyTreeDef, Values]:
    """`loss` of one micro-batch, its result's structure, and what each one has alone.

    The program's inputs are numbered as the weights are, and then as the arguments.
    """
    size, first = options.micro_batches, max(weights, default=-1) + 1
    paths, treedef = jax.tree.flatten_with_path((args[:1], args[1:], kwargs))
    leaves, batch, keys = {}, {}, {}
    for i, (path, x) in enumerate(paths, first):
        leaves[i] = x
        if path[0].idx == 0 and isinstance(x, kinds.ARRAY):
            batch[i] = (
                x if size == 1 else batches.split_batch(keystr(path[2:]), x, size)
            )
        elif size > 1 and batches.may_be_a_key(x):
            keys[i] = jnp.asarray(x)
    if size > 1 and not batch:
        raise ValueError(
            "micro_batches needs arrays to split: step(params, state, batch)."
        )
    inputs = weights | Batches(size, batch.keys()).first(batch) | keys

    def fn(given: Values) -> Tree:
        arguments = (given[i] if i in inputs else x for i, x in leaves.items())
        batch, rest, named = jax.tree.unflatten(treedef, arguments)
        result = loss({i: given[i] for i in weights}, *batch, *rest, **named)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        value = result[0] if is_pair else result
        if (
            is_pair != options.has_aux
            or getattr(value, "shape", None) != ()
            or not kinds.is_float(value)
        ):
            raise TypeError(
                "loss must return a float scalar, or (scalar, aux) if has_aux is True."
            )
        return jax.tree.map(lambda x: x if _is_numeric(x) else _Static(x), result)

    gaps = dict.fromkeys(range(first + len(paths)), 0)
    try:
        program, shapes = trace(fn, gaps | inputs)
    except (TypeError, ValueError) as error:
        if size > 1:
            error.add_note(
                "micro_batches splits each array in the first argument after state, "
                "and no other. Pass inputs and labels together there, and keys later."
            )
        raise
    for i, x in keys.items():
        is_key = x.dtype != "uint32" or program.takes_as_a_key(i)
        batch[i] = batches.split_key(x, size) if is_key else lax.broadcast(x, [size])
    return program, jax.tree.structure(shapes), batch
