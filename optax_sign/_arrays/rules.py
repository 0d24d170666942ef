"""Each paper's formula, on real arrays of one dtype.

A rule has two halves, and the new moments are stored in between. Its recurrence makes
them from the old ones and the gradient `g`. Its update then reads them.

The update comes from a function of scalars: `scale`, which is `-learning_rate`, the
step number `t`, the recurrence, and the other hyper-parameters. It multiplies by
`scale` first, so that a large gradient does not overflow.
"""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple, Self, override

import jax.numpy as jnp
from jax import Array

from optax_sign._arrays import cheap
from optax_sign._arrays.kinds import Arrays
from optax_sign._arrays.views import View

type Update = Callable[[View, Array], Array]  # From the new moments and `g`.
type Hyper = Mapping[str, Array]


@dataclasses.dataclass(frozen=True)
class Recurrence(abc.ABC):
    """What a rule keeps of its gradients. The fields are hyper-parameters."""

    names: ClassVar[tuple[str, ...]]  # Of its moments: ("mu",) or ("mu", "nu").

    @abc.abstractmethod
    def advance(self, old: View, g: Array) -> Arrays: ...

    @classmethod
    def of(cls, hyper: Hyper) -> Self:
        return cls(*(hyper[field.name] for field in dataclasses.fields(cls)))


@dataclasses.dataclass(frozen=True)
class Momentum(Recurrence):
    names = ("mu",)
    b1: Array

    @override
    def advance(self, old: View, g: Array) -> Arrays:
        return (self.b1 * old.m + (1 - self.b1) * g,)


@dataclasses.dataclass(frozen=True)
class MomentumAndPeak(Recurrence):
    names = ("mu", "nu")
    b1: Array
    b2: Array
    eps: Array  # The compact formats store `m / (v + eps)`.

    @override
    def advance(self, old: View, g: Array) -> Arrays:
        b1_m, b2_v = old.decayed(self.b1, self.b2)
        return b1_m + (1 - self.b1) * g, cheap.maximum(b2_v, abs(g))


class Formula(NamedTuple):
    """A rule at one step."""

    recurrence: Recurrence
    update: Update


class Rule(NamedTuple):
    keeps: type[Recurrence]
    update: Callable[..., Update]

    def at(self, scale: Array, t: Array, hyper: Hyper) -> Formula:
        kept = self.keeps.of(hyper)
        others = {k: x for k, x in hyper.items() if k not in vars(kept)}
        return Formula(kept, self.update(scale, t, kept, **others))


def adamax(
    scale: Array, t: Array, kept: MomentumAndPeak, caution: Array | None = None
) -> Update:
    """Kingma & Ba, section 7.1: `m / (1 - b1**t) / (v + eps)`."""
    factor = cautious(scale / bias_correction(kept.b1, t), caution)
    return lambda new, g: factor(new, g) * new.ratio(kept.eps)


def nesterov_adamax(
    scale: Array, t: Array, kept: MomentumAndPeak, caution: Array | None = None
) -> Update:
    """Dozat: `(b1 * m / (1 - b1**(t+1)) + (1 - b1) * g / (1 - b1**t)) / (v + eps)`."""
    b1 = kept.b1
    of_m, of_g = b1 / bias_correction(b1, t + 1), (1 - b1) / bias_correction(b1, t)
    # The two add up to 1.5 at first. Halved, they cannot make a large `g` overflow.
    a, b, factor = of_m / 2, of_g / 2, cautious(2 * scale, caution)
    return lambda new, g: factor(new, g) * new.mixed_ratio(a, b, g, kept.eps)


def addsign(
    scale: Array, t: Array, kept: Momentum, alpha: Array, sign_decay: Array
) -> Update:
    """Bello et al.: `(alpha + f * s) * g`, where `f` is the sign decay."""
    factor = addsign_factor(scale, alpha, sign_decay)
    return lambda new, g: factor(new.agreement(g)) * g


def powersign(
    scale: Array, t: Array, kept: Momentum, base: Array, sign_decay: Array
) -> Update:
    """Bello et al.: `base**(f * s) * g`, where `f` is the sign decay."""
    factor = cheap.tabulated(lambda s: scale * base ** (sign_decay * s))
    return lambda new, g: factor(new.agreement(g)) * g


ADAMAX = Rule(MomentumAndPeak, adamax)
NESTEROV_ADAMAX = Rule(MomentumAndPeak, nesterov_adamax)
ADDSIGN = Rule(Momentum, addsign)
POWERSIGN = Rule(Momentum, powersign)


def cautious(scale: Array, caution: Array | None) -> Update:
    """`scale * (1 + caution * s)`."""
    if caution is None:
        return lambda new, g: scale
    factor = addsign_factor(scale, 1, caution)
    return lambda new, g: factor(jnp.where(g == 0, 0, new.agreement(g)))


def addsign_factor(
    scale: Array, alpha: Array | int, f: Array
) -> Callable[[Array], Array]:
    """`scale * (alpha + f * s)`, as a function of `s`."""
    tied, swing = scale * alpha, scale * f
    return lambda s: tied + swing * s


def bias_correction(b1: Array, t: Array) -> Array:
    """`1 - b1**t`, without the cancellation that a `b1` near 1 brings."""
    near_one = -jnp.expm1(t * jnp.log(jnp.maximum(b1, 0.25)))
    return jnp.where(b1 < 0.5, 1 - b1**t, near_one)
