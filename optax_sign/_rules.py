"""Each paper's formula, on real arrays of one dtype.

A rule is a function of `scale`, the step number `t` and its own hyper-parameters, all
scalars. `scale` is `-learning_rate`, or 1 for a direction. A rule multiplies by it
first, so that a large gradient does not overflow. Nothing here knows trees, storage
or schedules.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from optax_sign import _xla


class LeafMoments(NamedTuple):
    """One array's momentum `m` and peak `v`. Those of one momentum have no `v`."""

    m: Array
    v: Any = None
    # Quicker ways to what the methods return, where compact storage has them.
    stored_sign: Array | None = None
    stored_ratio: Array | None = None
    stored_decay: Any = None  # A function of `b1` and `b2`.

    def decayed(self, b1: Array, b2: Array) -> tuple[Array, Array]:
        """`b1 * m` and `b2 * v`."""
        if self.stored_decay is not None:
            return self.stored_decay(b1, b2)
        return b1 * self.m, b2 * self.v

    def sign(self) -> Array:
        """`sign(m)`."""
        return _xla.sign(self.m) if self.stored_sign is None else self.stored_sign

    def ratio(self, eps: Array) -> Array:
        """`m / (v + eps)`, and 0 where that would divide by 0."""
        if self.stored_ratio is not None:
            return self.stored_ratio
        denominator = eps + self.v
        # The second test lets XLA drop the first when `eps` is a positive constant.
        is_zero = (denominator == 0) & (eps < jnp.finfo(eps.dtype).tiny)
        return jnp.where(is_zero, 0, self.m) / jnp.where(is_zero, 1, denominator)

    def mixed_ratio(self, a: Array, b: Array, g: Array, eps: Array) -> Array:
        """`(a * m + b * g) / (v + eps)`, where `g` is the newest gradient."""
        if self.stored_ratio is None:
            return LeafMoments(a * self.m + b * g, self.v).ratio(eps)
        # A stored `v` is below `abs(g)` by its rounding at most, unless out of range.
        fresh = LeafMoments(g, self.v).ratio(eps)
        return a * self.stored_ratio + b * _xla.maximum(
            -1.125, _xla.minimum(1.125, fresh)
        )


class Formula(NamedTuple):
    """The two halves of a step. The new moments are stored in between."""

    accumulate: Callable[[LeafMoments, Array], LeafMoments]  # From the old, and `g`.
    update: Callable[[LeafMoments, Array], Array]  # From the new, and `g`.


Rule = Callable[..., Formula]


def adamax(
    scale: Array,
    t: Array | None,
    b1: Array,
    b2: Array,
    eps: Array,
    caution: Array | None = None,
) -> Formula:
    """Kingma & Ba, section 7.1: `m / (1 - b1**t) / (v + eps)`.

    Without `t`, the bias is the caller's to correct.
    """
    size = scale if t is None else scale / bias_correction(b1, t)
    factor = cautious(size, caution)
    return Formula(
        momentum_and_peak(b1, b2), lambda new, g: factor(new, g) * new.ratio(eps)
    )


def nesterov_adamax(
    scale: Array,
    t: Array,
    b1: Array,
    b2: Array,
    eps: Array,
    caution: Array | None = None,
) -> Formula:
    """Dozat: `(b1 * m / (1 - b1**(t+1)) + (1 - b1) * g / (1 - b1**t)) / (v + eps)`."""
    of_m, of_g = b1 / bias_correction(b1, t + 1), (1 - b1) / bias_correction(b1, t)
    # The two add up to 1.5 at first. Halved, they cannot make a large `g` overflow.
    a, b, factor = of_m / 2, of_g / 2, cautious(2 * scale, caution)

    def update(new: LeafMoments, g: Array) -> Array:
        return factor(new, g) * new.mixed_ratio(a, b, g, eps)

    return Formula(momentum_and_peak(b1, b2), update)


def addsign(
    scale: Array, t: Array | None, b1: Array, alpha: Array, sign_decay: Array
) -> Formula:
    """Bello et al.: `(alpha + f * s) * g`, where `f` is the sign decay."""
    factor = addsign_factor(scale, alpha, sign_decay)
    return Formula(momentum(b1), lambda new, g: factor(agreement(new, g)) * g)


def powersign(
    scale: Array, t: Array | None, b1: Array, base: Array, sign_decay: Array
) -> Formula:
    """Bello et al.: `base**(f * s) * g`, where `f` is the sign decay."""
    factor = _xla.tabulated(lambda s: scale * base ** (sign_decay * s))
    return Formula(momentum(b1), lambda new, g: factor(agreement(new, g)) * g)


def momentum(b1: Array) -> Callable[[LeafMoments, Array], LeafMoments]:
    return lambda old, g: LeafMoments(b1 * old.m + (1 - b1) * g)


def momentum_and_peak(
    b1: Array, b2: Array
) -> Callable[[LeafMoments, Array], LeafMoments]:
    def accumulate(old: LeafMoments, g: Array) -> LeafMoments:
        b1_m, b2_v = old.decayed(b1, b2)
        return LeafMoments(m=b1_m + (1 - b1) * g, v=_xla.maximum(b2_v, abs(g)))

    return accumulate


def cautious(
    scale: Array, caution: Array | None
) -> Callable[[LeafMoments, Array], Array]:
    """`scale * (1 + caution * s)`, from the new moments and `g`."""
    if caution is None:
        return lambda new, g: scale
    factor = addsign_factor(scale, 1, caution)
    return lambda new, g: factor(jnp.where(g == 0, 0, agreement(new, g)))


def agreement(new: LeafMoments, g: Array) -> Array:
    """`s = sign(g) * sign(m)`, wherever `g` is not 0. The sign rules need no more."""
    return _xla.sign_times(g, new.sign())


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
