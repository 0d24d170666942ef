"""The two kinds of stage that a loss is cut into, each with its backward pass.

A stage keeps only its inputs, and runs again on the way back. As in `jax.grad`, only
what depends on the weights and bears on the loss is differentiated: the rest may have
no derivative, or one that is not finite.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence, Set
from typing import NamedTuple, cast

import jax.numpy as jnp
from jax import Array, lax

from optax_sign._jaxprs import questions
from optax_sign._jaxprs.program import Op, Program, Scan
from optax_sign._jaxprs.questions import Values
from optax_sign._layers.batches import Batches, added, finished, zero_sums

# For each result of a stage, the inputs whose derivatives reach it.
type Sources = dict[int, set[int]]
type Cotangents = list[tuple[int, Array]]  # Those of one value are yet to be added.


class Segment(NamedTuple):
    """Some of the loss, outside its layers."""

    program: Program
    inputs: Sequence[int]
    outputs: Sequence[int]
    effects: Sequence[Op]
    batches: Batches

    def forward(
        self, values: Values, active: Set[int]
    ) -> tuple[Values, Set[int], Sources]:
        """The outputs, those of them that depend on the weights, and what to keep."""
        run, sources = (
            self._run(self.outputs, self.effects),
            self._sources(values, active),
        )
        results = self.batches.map(run, self._given(values))
        return results, {v for v in sources if sources[v]}, sources

    def backward(self, values: Values, sources: Sources, cotangents: Values) -> Values:
        ours = {v: d for v, d in cotangents.items() if sources.get(v)}
        _check_repeats(self.program.needed(ours, self.inputs))
        given, inputs = self._given(values), _union(sources, ours)
        return (
            self.batches.pull(self._run(ours), given, inputs, ours)[0] if ours else {}
        )

    def both_ways(
        self, values: Values, active: Set[int], cotangents: Values
    ) -> tuple[Values, Values]:
        """The inputs' cotangents and the outputs, from one run."""
        inputs = _union(self._sources(values, active), cotangents)
        run = self._run(self.outputs, self.effects)
        return self.batches.pull(run, self._given(values), inputs, cotangents)

    def _sources(self, values: Values, active: Set[int]) -> Sources:
        given = self.batches.first(self._given(values))
        return questions.sources(self._run(self.outputs), given, active)

    def _given(self, values: Values) -> Values:
        return {v: values[v] for v in self.inputs}

    def _run(
        self, outputs: Iterable[int], effects: Sequence[Op] = ()
    ) -> Callable[[Values], Values]:
        wanted = {v: v for v in outputs}
        return functools.partial(self.program.run, wanted=wanted, also=effects)


class Stack(NamedTuple):
    """A weight that only one scan uses, after casts and transposes at most."""

    weight: int
    axis: int  # That of the layers.
    views: Sequence[Op]

    def seen(self, layer: Array) -> Array:
        """One layer as the scan has it, from a slice that has all of the axes."""
        for view in self.views:
            (layer,) = view(layer)
        return lax.squeeze(layer, [0])


class Saved(NamedTuple):
    """What the backward pass of some layers needs, by place among the scan's inputs."""

    given: Values
    carries: Values  # Each layer's.
    sources: Sources


# `visit(loop, n, gradients)` calls `gradients` once, with the weights of layer `n`.
# That gives their gradients, and those of the other inputs. `visit` returns the next
# `loop`, and the latter.
type Gradients = Callable[[Values], tuple[Values, Values]]
type Visit[T] = Callable[[T, Array, Gradients], tuple[T, Values]]


class Layers(NamedTuple):
    """A scan over stacks. Inside, its inputs and outputs go by their places."""

    op: Op
    scan: Scan
    stacks: dict[int, Stack]
    batches: Batches

    def weights(self, values: Values, n: Array | int) -> Values:
        return {
            s.weight: lax.dynamic_index_in_dim(values[s.weight], n, s.axis)
            for s in self.stacks.values()
        }

    def forward(
        self, values: Values, active: Set[int]
    ) -> tuple[Values, Set[int], Saved]:
        """The outputs, those of them that depend on the weights, and what to keep."""
        inputs = enumerate(self.op.inputs)
        given = {j: values[v] for j, v in inputs if j not in self.stacks}
        start = {j: self._for_each_batch(j, given[j]) for j in self.scan.carries}
        effects = [op for op in self.scan.body.ops if op.effects]
        run = self._run(range(len(self.op.outputs)), effects)

        def layer(carry: Values, n: Array) -> tuple[Values, tuple[Values, Values]]:
            arguments = self._arguments(given, n, carry, self.weights(values, n))
            results = self._inner.map(run, arguments)
            new = {j: results.pop(self._output(j)) for j in carry}
            return new, (carry, results)

        end, stacked = self._loop(layer, start, self.scan.reverse)
        carries, ys = stacked
        results = {self._output(j): x for j, x in end.items()} | self._batches_first(ys)
        first = self._arguments(given, 0, start, self.weights(values, 0))
        sources = self._sources(self._inner.first(first), active)
        ours = {self._output(j) for j in start if self.op.inputs[j] in active}
        ours |= {o for o in sources if sources[o]}
        return (
            {self.op.outputs[o]: x for o, x in results.items()},
            {self.op.outputs[o] for o in ours},
            Saved(given, carries, sources),
        )

    def backward[T](
        self, saved: Saved, cotangents: Values, visit: Visit[T], loop: T
    ) -> tuple[T, Cotangents]:
        """Visits each layer, last first. Also gives the other inputs' cotangents."""
        given, carries, sources = saved
        outputs = enumerate(self.op.outputs)
        d_outputs = {o: cotangents[v] for o, v in outputs if v in cotangents}
        wanted, inputs = self._bearing_on(d_outputs, sources)
        _check_repeats(self.scan.body.needed(self.scan.body.outputs[o] for o in wanted))
        d_carry = {j: jnp.zeros_like(carries[j][0]) for j in inputs & carries.keys()}
        d_carry |= {j: d_outputs.pop(self._output(j), d) for j, d in d_carry.items()}
        constants = {j: given[j] for j in inputs if j < self.scan.carries.start}

        def layer(
            carry: tuple[T, Values, Values], n: Array
        ) -> tuple[tuple[T, Values, Values], Values]:
            loop, d_carry, sums = carry

            def gradients(weights: Values) -> tuple[Values, Values]:
                start = {j: _at(x, n, 0) for j, x in carries.items()}
                d_results = {
                    o: _at(d, n, self._inner.size > 1) for o, d in d_outputs.items()
                }
                d_results |= {self._output(j): d for j, d in d_carry.items()}
                arguments = self._arguments(given, n, start, weights)
                grads, _ = self._inner.pull(
                    self._run(wanted), arguments, inputs, d_results
                )
                return {s.weight: grads.pop(j) for j, s in self.stacks.items()}, grads

            loop, grads = visit(loop, n, gradients)
            d_xs = {j: d for j, d in grads.items() if j >= self.scan.carries.stop}
            return (loop, {j: grads[j] for j in d_carry}, added(sums, grads)), d_xs

        start = loop, d_carry, zero_sums(constants)
        (loop, d_carry, sums), d_xs = self._loop(layer, start, not self.scan.reverse)
        grads = finished(sums, constants)
        for j, d in d_carry.items():
            grads[j] = d.sum(0) if self._is_broadcast(j) else d
        for j, d in d_xs.items():
            grads[j] = d.swapaxes(0, 1) if self._inner.has_axis(j) else d
        return loop, [(self.op.inputs[j], d) for j, d in grads.items()]

    def _sources(self, arguments: Values, active: Set[int]) -> Sources:
        """A carry that is active after one layer is so before the next."""
        run = self._run(range(len(self.op.outputs)))
        ours = {j for j, v in enumerate(self.op.inputs) if v in active} | {*self.stacks}
        while True:
            sources = questions.sources(run, arguments, ours)
            more = {j for j in self.scan.carries if sources.get(self._output(j))}
            if more <= ours:
                return sources
            ours |= more

    def _bearing_on(
        self, outputs: Collection[int], sources: Sources
    ) -> tuple[set[int], set[int]]:
        """The outputs and inputs of a layer that bear on these outputs of the scan."""
        inputs = _union(sources, outputs) | {*self.stacks}
        inputs |= {j for j in self.scan.carries if self._output(j) in outputs}
        more = {self._output(j) for j in self.scan.carries if j in inputs} | {*outputs}
        return (more, inputs) if more <= {*outputs} else self._bearing_on(more, sources)

    @property
    def _inner(self) -> Batches:
        split = {j for j, v in enumerate(self.op.inputs) if v in self.batches.split}
        return self.batches._replace(split=split | {*self.scan.carries})

    def _output(self, carry: int) -> int:
        return carry - self.scan.carries.start

    def _is_broadcast(self, carry: int) -> bool:
        return self.batches.size > 1 and self.op.inputs[carry] not in self.batches.split

    def _for_each_batch(self, carry: int, x: Array) -> Array:
        return lax.broadcast(x, [self.batches.size]) if self._is_broadcast(carry) else x

    def _batches_first(self, ys: Values) -> Values:
        return {
            o: y.swapaxes(0, 1) if self.batches.size > 1 else y for o, y in ys.items()
        }

    def _arguments(
        self, given: Values, n: Array | int, carry: Values, weights: Values
    ) -> Values:
        xs = (j for j in given if j >= self.scan.carries.stop)
        sliced = {j: _at(given[j], n, self._inner.has_axis(j)) for j in xs}
        return (
            given
            | carry
            | sliced
            | {j: weights[s.weight] for j, s in self.stacks.items()}
        )

    def _run(
        self, outputs: Iterable[int], effects: Sequence[Op] = ()
    ) -> Callable[[Values], Values]:
        wanted = {o: self.scan.body.outputs[o] for o in outputs}

        def run(arguments: Values) -> Values:
            weights = {j: s.seen(arguments[j]) for j, s in self.stacks.items()}
            return self.scan.body.run(arguments | weights, wanted, effects)

        return run

    def _loop[C, Y](
        self, layer: Callable[[C, Array], tuple[C, Y]], start: C, reverse: bool
    ) -> tuple[C, Y]:
        return lax.scan(layer, start, jnp.arange(self.scan.length), reverse=reverse)


def _at(x: Array, n: Array | int, axis: int) -> Array:
    return cast(Array, lax.dynamic_index_in_dim(x, n, int(axis), keepdims=False))


def _union(sources: Sources, outputs: Iterable[int]) -> set[int]:
    return set().union(*(sources.get(v, ()) for v in outputs))


def _check_repeats(ops: Iterable[Op]) -> None:
    if once := [op.name for op in ops if not op.may_repeat]:
        raise ValueError(
            f"The gradient needs the result of `{once[0]}`, which has an effect, as "
            "an io_callback or a ref has. The backward pass would run it again. Pass "
            "that result in as an argument, and return statistics from the layer."
        )
