"""The one lift of a rule to an optax `GradientTransformation`."""

import dataclasses
import numbers
import zlib
from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike
from optax import ScalarOrSchedule

from optax_sign._arrays import checks, kinds
from optax_sign._arrays.kinds import Arrays, Leaf, Tree
from optax_sign._arrays.rules import Rule
from optax_sign._trees import align, extras, states, step, tables
from optax_sign._trees.gate import Gate

StateFormat = Literal["full", "16bit", "8bit"]
Rounding = Literal["stochastic", "nearest"]


def optimizer(
    rule: Rule,
    hyper: Mapping[str, ScalarOrSchedule],
    state_format: StateFormat,
    seed: ArrayLike,
    learning_rate: ScalarOrSchedule,
    rounding: Rounding,
    weight_decay: ScalarOrSchedule | None = None,
    mask: Tree = None,
) -> optax.GradientTransformationExtraArgs:
    """Gives `rule` its state, schedules, weight decay, rounding and checks."""
    _constant("learning_rate", learning_rate)
    if weight_decay is not None:
        _constant("weight_decay", weight_decay)
    checks.one_of("rounding", rounding, ("stochastic", "nearest"))
    checks.mask(mask)
    lifted = _Lifted(
        rule,
        _layout(rule, hyper, state_format),
        hyper,
        checks.seed(seed),
        learning_rate,
        rounding == "stochastic",
        weight_decay,
        mask,
    )
    return optax.GradientTransformationExtraArgs(lifted.init, lifted.update)


class Direction(optax.GradientTransformationExtraArgs):
    """A transformation whose updates point up the loss, until a rate scales them."""


def direction(
    rule: Rule,
    hyper: Mapping[str, ScalarOrSchedule],
    state_format: StateFormat,
    seed: ArrayLike,
) -> Direction:
    """The same without a rate: a step of -1 times the direction, turned round."""
    layout = _layout(rule, hyper, state_format)
    lifted = _Lifted(rule, layout, hyper, checks.seed(seed), learning_rate=-1.0)
    return Direction(lifted.init, lifted.update)


def _constant(name: str, value: ScalarOrSchedule) -> float | None:
    """Checks a hyper-parameter, and returns it if it is known already."""
    return None if callable(value) else checks.hyperparameter(name, value)


def _layout(
    rule: Rule, hyper: Mapping[str, ScalarOrSchedule], state_format: str
) -> states.Layout:
    known = {name: _constant(name, value) for name, value in hyper.items()}
    return states.choose(rule.keeps, state_format, known.get("b1") or 0)


@dataclasses.dataclass(frozen=True, eq=False)
class _Lifted:
    """Schedules and masks run here, where an eager caller's values are concrete."""

    rule: Rule
    layout: states.Layout
    hyper: Mapping[str, ScalarOrSchedule]
    seed: ArrayLike
    learning_rate: ScalarOrSchedule
    stochastic: bool = False
    weight_decay: ScalarOrSchedule | None = None
    mask: Tree = None

    def init(self, params: Tree) -> Tree:
        fmt, count = self.layout.format, jnp.zeros((), jnp.int32)

        def zeros(name: str, p: Leaf) -> Arrays:
            if p is None:
                return ()
            if not isinstance(p, jax.ShapeDtypeStruct | numbers.Number):
                checks.array(name, p)
            return tuple(states.zeros(fmt, name, p) for _ in self.layout.trees)

        named = align.named(params).items()
        stored = [zeros(f"params{name}", kinds.value(p)) for name, p in named]
        hyper = {name: _read(x, count) for name, x in self.hyper.items()}
        frame = fmt.first_frame(self.rule.keeps.of(step.cast(hyper, jnp.float32)))
        return self.layout.written(count, frame, params, stored)

    def update(
        self,
        updates: Tree,
        state: Tree,
        params: Tree = None,
        *,
        rows: Tree = None,
        **extra_args: Any,
    ) -> tuple[Tree, Tree]:
        tree, part = self.layout.tree(state), extras.Part.among(extra_args)
        weights = _weights(params, tree)
        decays = self._decays(params, tree, len(weights), part)
        verdict, on_the_fly = None, extras.ON_THE_FLY in extra_args
        gate: Gate | None = extra_args.get(extras.GATE)
        if gate and (unclipped := gate.unclipped(updates)) is not None:
            updates, verdict = unclipped, gate.verdict  # The kernel clips.
        elif gate:
            verdict, on_the_fly = gate.verdict._replace(factors=()), True

        plan = step.Plan(self.rule, self.layout, self.stochastic, decays, on_the_fly)
        scalars = step.Scalars(
            _read(self.learning_rate, state.count),
            None
            if self.weight_decay is None
            else _read(self.weight_decay, state.count),
            {name: _read(x, state.count) for name, x in self.hyper.items()},
            self.seed,
            part.layer,
            verdict,
            zlib.crc32(bytes(decays)) >> 1 if callable(self.mask) else None,
        )
        ids = tables.as_ids(rows, tree)
        updates, new = step.update(plan, scalars, updates, state, weights, ids)
        if gate:
            gate.vouch(self.layout.trees, state, updates, new)
        return updates, new

    def _decays(
        self, params: Tree, tree: Tree, size: int, part: extras.Part
    ) -> tuple[bool, ...]:
        mask = self.mask
        if self.weight_decay is None:
            return (False,) * size
        checks.params_given("weight_decay", params)
        # An Equinox module full of bools is callable, but is no function.
        if callable(mask) and all(map(callable, jax.tree.leaves(mask))):
            mask = mask(part.shapes.restored(params))
        if mask is None:
            return (True,) * size
        return tuple(map(bool, align.spread("mask", mask, tree)))


def _weights(params: Tree, tree: Tree) -> list[Leaf]:
    """Where `init` saw None, Equinox users pass a function or another non-array."""
    stored = jax.tree.leaves(tree, is_leaf=lambda x: x is None)
    if params is None:
        return [None] * len(stored)
    pairs = zip(stored, align.aligned("params", params, tree), strict=True)
    return [None if x is None else p for x, p in pairs]


def _read(value: ScalarOrSchedule, count: Array) -> ArrayLike:
    return value(kinds.value(count)) if callable(value) else value
