"""What a rule can ask of an array's moments, whatever their format."""

import dataclasses
from typing import Protocol

import jax.numpy as jnp
from jax import Array

from optax_sign._arrays import cheap
from optax_sign._arrays.kinds import Arrays


class View(Protocol):
    """The methods define the answers. A format may have a quicker way to the same."""

    @property
    def moments(self) -> Arrays:
        """`(m,)` or `(m, v)`."""

    @property
    def m(self) -> Array:
        return self.moments[0]

    @property
    def v(self) -> Array:
        return self.moments[1]

    def decayed(self, b1: Array, b2: Array) -> tuple[Array, Array]:
        return b1 * self.m, b2 * self.v

    def agreement(self, g: Array) -> Array:
        """`s = sign(g) * sign(m)`, wherever `g` is finite and not 0."""
        return cheap.sign_times(g, cheap.sign(self.m))

    def ratio(self, eps: Array) -> Array:
        return quotient(self.m, self.v, eps)

    def mixed_ratio(self, a: Array, b: Array, g: Array, eps: Array) -> Array:
        """`(a * m + b * g) / (v + eps)`, where `g` is the newest gradient."""
        return quotient(a * self.m + b * g, self.v, eps)


@dataclasses.dataclass(frozen=True)
class Floats(View):
    arrays: Arrays

    @property
    def moments(self) -> Arrays:
        return self.arrays


def quotient(m: Array, v: Array, eps: Array) -> Array:
    """`m / (v + eps)`, and 0 where that would divide by 0 or by a subnormal."""
    denominator, tiny = eps + v, jnp.finfo(eps.dtype).tiny
    # The second test lets XLA drop the first when `eps` is a positive constant.
    is_zero = (abs(denominator) < tiny) & (eps < tiny)
    return jnp.where(is_zero, 0, m) / jnp.where(is_zero, 1, denominator)
