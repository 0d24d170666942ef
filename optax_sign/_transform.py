"""The one lift of a rule to an optax `GradientTransformation`."""

import dataclasses
import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from optax_sign import _checks, _part, _rows, _step, _storage, _trees, _xla
from optax_sign._gate import Gate
from optax_sign._kernel import Verdict
from optax_sign._rules import Rule
from optax_sign._step import Inputs, Plan, Step


def lift(
    rule: Rule,
    formats: dict[str, _storage.Format],
    hyper: dict[str, Any],
    state_format: str,
    seed: ArrayLike,
    rounding: str = "nearest",
    mask: Any = None,
    **optional: optax.ScalarOrSchedule | None,
) -> optax.GradientTransformationExtraArgs:
    """Gives `rule` its state, schedules, weight decay, rounding and checks.

    `hyper` holds the rule's arguments and the `learning_rate`, without which the
    updates are the rule's direction. Those in `optional`, like `weight_decay`, may be
    None.
    """
    hyper = hyper | {k: v for k, v in optional.items() if v is not None}
    known = {
        k: _checks.hyperparameter(k, v) for k, v in hyper.items() if not callable(v)
    }
    _checks.one_of("rounding", rounding, ("stochastic", "nearest"))
    _checks.mask(mask)
    fmt = _storage.choose(formats, state_format, known.get("b1"))
    plan = Plan(rule, fmt, rounding == "stochastic")
    optimizer = Optimizer(plan, hyper, mask, _checks.seed(seed))
    return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)


@dataclasses.dataclass(frozen=True, eq=False)
class Optimizer:
    plan: Plan
    hyper: dict[str, Any]
    mask: Any
    seed: ArrayLike

    def init(self, params: optax.Params) -> optax.OptState:
        fmt, stored = self.plan.format, []
        for name, p in _trees.named(params).items():
            p = _trees.value(p)
            if not isinstance(p, (type(None), jax.ShapeDtypeStruct, numbers.Number)):
                _checks.array(f"params{name}", p)
            stored.append(None if p is None else fmt.zeros(f"params{name}", p))
        count = jnp.zeros((), jnp.int32)
        frame = fmt.next_frame(None, _step.cast(self._hyper_at(count), jnp.float32))
        trees = _trees.unzip(fmt.trees, stored, _trees.structure(params))
        return fmt.state(count, **trees, **frame)

    def update(
        self,
        updates: optax.Updates,
        state: Any,
        params: optax.Params | None = None,
        *,
        rows: Any = None,
        optax_sign_gate: Gate | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        rows = _rows.as_ids(rows, _trees.first_tree(self.plan.format, state))
        inputs = functools.partial(self.inputs, state, params, _part.among(extra_args))
        if not (gate := optax_sign_gate):
            return _optax_sign_update(inputs(None), updates, rows)
        updates, verdict, is_computed = gate.open(updates)
        with _xla.fusing(is_computed or _xla.fusing.value):
            result = _optax_sign_update(inputs(verdict), updates, rows)
        gate.vouch(self.plan.format.trees, state, *result)
        return result

    def inputs(
        self,
        state: Any,
        params: optax.Params | None,
        part: _part.Part,
        verdict: Verdict | None,
    ) -> Inputs:
        """Schedules and masks run here, where an eager caller's values are concrete."""
        tree = _trees.first_tree(self.plan.format, state)
        stored = jax.tree.leaves(tree, is_leaf=lambda x: x is None)
        weights: list[Any] = [None] * len(stored)
        if params is not None:
            # Where init saw None, Equinox users pass a function or another non-array.
            pairs = zip(stored, _trees.aligned("params", params, tree), strict=True)
            weights = [None if x is None else p for x, p in pairs]
        decays = ("weight_decay" in self.hyper,) * len(stored)
        if "weight_decay" in self.hyper:
            _checks.params_given("weight_decay", params)
            mask = self.mask
            # An Equinox module full of bools is callable, but is no function.
            if callable(mask) and all(map(callable, jax.tree.leaves(mask))):
                mask = mask(params)
            if mask is not None:
                decays = tuple(map(bool, _trees.spread("mask", mask, tree)))
        if part.masks is not None:
            part.masks.append(decays)
        hyper, checking = self._hyper_at(state.count), _checks.enabled()
        return Inputs(
            state,
            weights,
            hyper,
            self.seed,
            part.layer,
            verdict,
            self.plan,
            decays,
            checking,
        )

    def _hyper_at(self, count: Array) -> dict[str, Any]:
        return {
            k: v(_trees.value(count)) if callable(v) else v
            for k, v in self.hyper.items()
        }


@jax.jit
def _optax_sign_update(
    inputs: Inputs, grads: optax.Updates, rows: Any
) -> tuple[optax.Updates, optax.OptState]:
    """Steps all leaves. The checks run while tracing, so a repeat costs nothing.

    `_jaxprs` knows it by the start of its name.
    """
    step, done, dense = Step(inputs), {}, {}
    grads = map(_trees.value, _trees.aligned("updates", grads, step.tree))
    rows = map(_trees.value, _trees.spread("rows", rows, step.tree))
    for i, (leaf, g, ids) in enumerate(zip(step.leaves, grads, rows, strict=True)):
        if _trees.is_absent(g):
            done[i] = step.idle(leaf)
        elif ids is None:
            dense[i] = leaf, g
        else:
            done[i] = _rows.step_rows(step, leaf, g, ids)
    done |= step.dense(dense)
    results = [done[i] for i in range(len(done))]
    updates = _trees.structure(step.tree).unflatten(update for update, _ in results)
    return updates, step.state([stored for _, stored in results])
