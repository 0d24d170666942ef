"""One optimizer step over a tree: its shared scalars, and a kernel for each leaf."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from optax_sign._arrays import checks, fences, kinds, rounding, stacking
from optax_sign._arrays.formats import Frame, Packed
from optax_sign._arrays.kernel import Jitted, Kernel, Verdict
from optax_sign._arrays.kinds import Leaf, Tree
from optax_sign._arrays.rounding import Dither
from optax_sign._arrays.rules import Rule
from optax_sign._arrays.stacking import Job
from optax_sign._jaxprs.questions import ELEMENTWISE
from optax_sign._trees import align, tables
from optax_sign._trees.states import Layout, Slot


@dataclasses.dataclass(frozen=True)
class Plan:
    """What selects a compiled program."""

    rule: Rule
    layout: Layout
    stochastic: bool
    decays: tuple[bool, ...]  # For each leaf.
    on_the_fly: bool

    def rounds_weight(self, p: Leaf) -> bool:
        return self.stochastic and kinds.is_half(p)


class Scalars(NamedTuple):
    """That program's numbers. Schedules have been read."""

    learning_rate: ArrayLike
    weight_decay: ArrayLike | None
    hyper: Mapping[str, ArrayLike]  # The rule's.
    seed: ArrayLike
    layer: Array | None  # If each leaf is one layer of a stack, its index.
    verdict: Verdict | None
    mask_checksum: int | None  # Unused. It shows in a jaxpr what a mask function chose.


class _Kind(NamedTuple):
    """Leaves of one kind share a kernel."""

    dtype: np.dtype
    update_dtype: np.dtype
    decays: bool
    rounds_weight: bool


def real(x: ArrayLike, dtype: DTypeLike) -> Array:
    """A hyper-parameter as a scalar of the dtype that a rule is to work in."""
    return jnp.asarray(x).real.astype(dtype).reshape(())


def cast(hyper: Mapping[str, ArrayLike], dtype: DTypeLike) -> dict[str, Array]:
    return {name: real(x, dtype) for name, x in hyper.items()}


@functools.partial(checks.jit, statics=1, name=f"{ELEMENTWISE}update")
def update(
    plan: Plan,
    scalars: Scalars,
    grads: Tree,
    state: Tree,
    params: list[Leaf],
    rows: Tree,
) -> tuple[Tree, Tree]:
    """Steps all leaves. `params` has one for each leaf of the state's trees."""
    tree, slots = plan.layout.tree(state), plan.layout.slots(state)
    params = list(map(kinds.value, params))
    grads = list(map(kinds.value, align.aligned("updates", grads, tree)))
    rows = list(map(kinds.value, align.spread("rows", rows, tree)))
    shared = _Shared.of(plan, scalars, state, slots, params)

    active = {
        i: _kind(plan, slots[i], g, params[i], rows[i], plan.decays[i])
        for i, g in enumerate(grads)
        if not kinds.is_absent(g)
    }
    kernels = {kind: shared.kernel(kind) for kind in dict.fromkeys(active.values())}
    jobs = {
        i: Job(kernels[kind], slots[i].stored, grads[i], params[i], shared.firsts[i])
        for i, kind in active.items()
    }
    dense = stacking.step_all({i: job for i, job in jobs.items() if rows[i] is None})

    def result(i: int, slot: Slot) -> tuple[Array | None, kinds.Arrays]:
        if i in jobs:
            return dense.get(i) or tables.step_rows(jobs[i], rows[i])
        if not slot.is_trained:
            return slot.no_update(params[i]), slot.stored
        idle = plan.layout.format.idle(slot.stored, shared.frame, shared.new_frame)
        return slot.no_update(params[i]), idle

    results = [result(i, slot) for i, slot in enumerate(slots)]
    updates, stored = [u for u, _ in results], [arrays for _, arrays in results]
    state = plan.layout.written(shared.t, shared.new_frame, tree, stored)
    return align.like(tree, updates), state


def _kind(plan: Plan, slot: Slot, g: Leaf, p: Leaf, ids: Leaf, decays: bool) -> _Kind:
    """Checks a leaf that has a gradient."""
    name = slot.name
    if not slot.is_trained:
        checks.untrained(name)
    if p is not None:
        checks.like(f"params{name}", p, "its state", slot.stored[0])
    elif plan.rounds_weight(g):
        raise ValueError(
            f"updates{name} is {g.dtype}, and such weights stop moving unless they "
            "are rounded stochastically. Call update(updates, state, params), or "
            "pass rounding='nearest' to the optimizer."
        )
    if ids is None:
        for field, x in zip(plan.layout.trees, slot.stored, strict=True):
            checks.like(f"updates{name}", g, f"its parameter's state.{field}", x)
    else:
        tables.check(name, ids, g, slot.stored[0])
    dtype = jnp.finfo(kinds.widest(slot.stored[0].dtype, g.dtype, jnp.float32)).dtype
    return _Kind(dtype, kinds.update_dtype(g, p), decays, plan.rounds_weight(p))


class _Shared(NamedTuple):
    """What is worked out once for all leaves."""

    plan: Plan
    scalars: Scalars
    t: Array  # The new count.
    frame: Frame
    new_frame: Frame
    state_dither: Dither
    weight_dither: Dither
    firsts: list[ArrayLike]  # Each leaf's first position, for the noise.

    @classmethod
    def of(
        cls, plan: Plan, s: Scalars, state: Tree, slots: list[Slot], params: list[Leaf]
    ) -> "_Shared":
        numbers = {"learning_rate": s.learning_rate, "weight_decay": s.weight_decay}
        for name, x in (numbers | dict(s.hyper)).items():
            if x is not None or name != "weight_decay":
                checks.scalar(name, x)
        fmt, (count, frame) = plan.layout.format, plan.layout.scalars(state)
        new_frame = fmt.next_frame(frame, plan.rule.keeps.of(cast(s.hyper, "float32")))
        if s.verdict:  # So that idle words are not rewritten either.
            keep = functools.partial(jnp.where, s.verdict.live)
            new_frame = jax.tree.map(keep, new_frame, frame)

        def noise() -> tuple[Dither, Dither, list[ArrayLike]]:
            return (
                Dither.draw(count, rounding.STATE_STREAM, s.seed),
                Dither.draw(count, rounding.WEIGHT_STREAM, s.seed),
                [rounding.first_position(i, p, s.layer) for i, p in enumerate(params)],
            )

        noisy = [
            slot.stored[0]
            for slot, p in zip(slots, params, strict=True)
            if slot.is_trained and (isinstance(fmt, Packed) or plan.rounds_weight(p))
        ]
        t = jnp.asarray(optax.safe_increment(count))
        return cls(plan, s, t, frame, new_frame, *fences.precomputed(noise, noisy))

    def kernel(self, kind: _Kind) -> Jitted:
        s, dtype, fmt = self.scalars, kind.dtype, self.plan.layout.format
        scale, decay = -real(s.learning_rate, dtype), s.weight_decay
        kernel = Kernel(
            dtype,
            kind.update_dtype,
            self.plan.rule.at(scale, self.t.astype(dtype), cast(s.hyper, dtype)),
            fmt,
            self.frame,
            self.new_frame,
            scale * real(decay, dtype) if kind.decays and decay is not None else None,
            self.state_dither if isinstance(fmt, Packed) else None,
            self.weight_dither if kind.rounds_weight else None,
            s.verdict,
            self.plan.on_the_fly,
        )
        return Jitted.of(kernel)
