"""An optimizer's state, and how each leaf's part of it is read and written.

The keys are in users' checkpoints. Each format has its own, so that no checkpoint
opens as another.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from optax_sign._arrays import checks, formats, kinds, sharding
from optax_sign._arrays.formats import Format, Frame, Packed
from optax_sign._arrays.kinds import Arrays, Leaf, Tree
from optax_sign._arrays.rules import Recurrence
from optax_sign._trees import align


class AdamaxState(NamedTuple):
    count: Array  # type: ignore[assignment]
    mu: Tree
    nu: Tree


class Adamax16State(NamedTuple):
    count: Array  # type: ignore[assignment]
    mu_nu_16bit: Tree
    nu_scale: Array
    mu_eps: Array


class Adamax8State(NamedTuple):
    count: Array  # type: ignore[assignment]
    mu_nu_8bit: Tree
    nu_scale: Array
    mu_eps: Array


class SignState(NamedTuple):
    count: Array  # type: ignore[assignment]
    mu: Tree


class Sign16State(NamedTuple):
    count: Array  # type: ignore[assignment]
    mu_16bit: Tree


class Sign8State(NamedTuple):
    count: Array  # type: ignore[assignment]
    mu_8bit: Tree


class Slot(NamedTuple):
    """One parameter's part of a state."""

    name: str
    stored: Arrays  # One from each tree. There are none if the parameter is None.
    is_trained: bool

    @classmethod
    def read(cls, name: str, leaves: Sequence[Leaf]) -> "Slot":
        """Checkpoints have arrays of False for a parameter that is no float."""
        stored = tuple(kinds.value(x) for x in leaves if x is not None)
        return cls(name, stored, bool(stored) and stored[0].dtype != bool)

    def no_update(self, p: Array | None) -> Array | None:
        """What `apply_updates` takes for a parameter that stays."""
        if not self.stored or (p is not None and kinds.is_key(p)):
            return None
        if p is None:
            return jnp.zeros_like(
                self.stored[0], "float32" if self.is_trained else bool
            )
        return jnp.zeros_like(p)


def zeros(fmt: Format, name: str, p: Leaf) -> Array:
    """One array of a parameter's slot, before its first gradient."""
    seen = jax.typeof(p)  # As jit sees it: float64 may become float32.
    if not kinds.is_float(seen):
        return sharding.zeros_like(p, bool)
    if jnp.issubdtype(seen.dtype, jnp.floating):
        checks.floating(name, seen)
    dtype = kinds.widest(seen.dtype, jnp.float32)
    if not isinstance(fmt, Packed):
        return sharding.zeros_like(p, dtype)
    if dtype != jnp.float32:
        raise TypeError(
            f"{name} has dtype {dtype}, but compact moments are real and have "
            "float32's range at most. Use state_format='full'."
        )
    return sharding.zeros_like(p, fmt.word)


class Layout(NamedTuple):
    """A format, and the class of state that holds it."""

    format: Format
    state: Callable[..., Tree]
    trees: tuple[str, ...]  # The state's fields that are shaped like the parameters.
    moments: tuple[str, ...]

    def tree(self, state: Tree) -> Tree:
        """A tree of the state that is shaped like the parameters."""
        fields = vars(self.state)["_fields"]
        if getattr(state, "_fields", None) != fields:
            got = getattr(state, "_fields", type(state).__name__)
            problem = f"state must have the fields {fields}; got {got}."
            raise TypeError(f"{problem} {advice(state)}")
        return getattr(state, self.trees[0])

    def scalars(self, state: Tree) -> tuple[Array, Frame]:
        """The state's count and frame."""
        names = (name for name in state._fields if name not in self.trees)
        frame = {name: align.unboxed(getattr(state, name)) for name in names}
        for name, x in frame.items():
            checks.uncast(f"state.{name}", x, int if name == "count" else None)
        count = frame.pop("count")
        return count, {name: x.astype(jnp.float32) for name, x in frame.items()}

    def slots(self, state: Tree) -> list[Slot]:
        tree = self.tree(state)
        word = self.format.word if isinstance(self.format, Packed) else None
        columns = (align.aligned("state", getattr(state, k), tree) for k in self.trees)
        slots = list(map(Slot.read, align.named(tree), zip(*columns, strict=True)))
        for slot in (slot for slot in slots if slot.is_trained):
            for field, x in zip(self.trees, slot.stored, strict=True):
                checks.uncast(f"state.{field}{slot.name}", x, word)
        return slots

    def written(
        self, count: Array, frame: Frame, like: Tree, stored: Sequence[Arrays]
    ) -> Tree:
        """A state, from what is to be stored for each leaf of `like`."""
        return self.state(count, **unzip(self.trees, stored, like), **frame)


def unzip(fields: Sequence[str], each: Sequence[Arrays], like: Tree) -> dict[str, Tree]:
    """A tree for each field, from each leaf's arrays. A leaf without any gets None."""
    return {
        field: align.like(like, (arrays[i] if arrays else None for arrays in each))
        for i, field in enumerate(fields)
    }


_MU, _MU_NU = ("mu",), ("mu", "nu")
_LAYOUTS = {
    _MU_NU: {
        "full": Layout(formats.FULL, AdamaxState, _MU_NU, _MU_NU),
        "16bit": Layout(formats.PEAK_16, Adamax16State, ("mu_nu_16bit",), _MU_NU),
        "8bit": Layout(formats.PEAK_8, Adamax8State, ("mu_nu_8bit",), _MU_NU),
    },
    _MU: {
        "full": Layout(formats.FULL, SignState, _MU, _MU),
        "16bit": Layout(formats.MOMENTUM_16, Sign16State, ("mu_16bit",), _MU),
        "8bit": Layout(formats.MOMENTUM_8, Sign8State, ("mu_8bit",), _MU),
    },
}
BY_STATE = {x.state: x for family in _LAYOUTS.values() for x in family.values()}


def choose(keeps: type[Recurrence], name: str, b1: float) -> Layout:
    """The format called `name`, if it can hold this recurrence at this `b1`."""
    family = _LAYOUTS[keeps.names]
    checks.one_of("state_format", name, family)
    fmt = family[name].format
    if isinstance(fmt, Packed) and fmt.holds is not keeps:
        raise ValueError(
            f"state_format={name!r} holds {fmt.holds.__name__}, but this rule keeps "
            f"{keeps.__name__}; use state_format='full'."
        )
    if isinstance(fmt, Packed) and not fmt.tracks(b1):
        able = [key for key, layout in family.items() if layout.format.tracks(b1)]
        raise ValueError(
            f"b1={b1} is beyond state_format={name!r}, which tracks b1 up to "
            f"{fmt.max_b1}; use state_format={able[-1]!r}."
        )
    return family[name]


def find(state: Tree) -> list[Tree]:
    """The states of our optimizers, wherever they are in `state`."""
    return align.find(state, BY_STATE)


def advice(state: Tree) -> str:
    """What to do with something that is not the state that we expect."""
    if type(state) in BY_STATE:
        return (
            "To change the rule or state_format, call "
            "set_moments(tx.init(params), get_moments(state))."
        )
    if isinstance(state, dict | list):
        return (
            "A checkpoint restored without a target loses its types; restore it with "
            "tx.init(params) as the target."
        )
    if align.find(state, [optax.ScaleByAdamState]):
        return (
            "To continue a run of optax.adamax, take the ScaleByAdamState in its state "
            "and call set_moments(tx.init(params), Moments(*that))."
        )
    return "Pass the state that tx.init or tx.update returned."
