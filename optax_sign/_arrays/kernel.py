"""One step of an array, or a part of one: load, advance, store, update, round."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from optax_sign._arrays import fences, rounding, shapes, sharding
from optax_sign._arrays.formats import Format, Frame
from optax_sign._arrays.kinds import Arrays, each
from optax_sign._arrays.rounding import Dither
from optax_sign._arrays.rules import Formula

type Stepped = tuple[Array, Arrays]  # An update, and what to store.
type Method = Callable[[Arrays, Array, Array | None, ArrayLike], Stepped]


class Verdict(NamedTuple):
    """What a guard made of a gradient."""

    live: Array  # If False, the step changes nothing.
    factors: Arrays  # They clip it, one after the other.

    def clipped(self, g: Array) -> Array:
        for factor in self.factors:
            g *= factor.astype(g.dtype)
        return g


class Kernel(NamedTuple):
    """What all arrays of one kind share in one step. Each optional part is a stage."""

    dtype: np.dtype  # Of the arithmetic, and of the formula's scalars.
    update_dtype: np.dtype
    formula: Formula
    format: Format
    frame: Frame
    new_frame: Frame
    weight_decay: Array | None = None  # With the learning rate and its sign.
    state_dither: Dither | None = None
    weight_dither: Dither | None = None
    verdict: Verdict | None = None
    on_the_fly: bool = False  # The gradient is computed, and must not be stored.

    @property
    def rounds(self) -> bool:
        return bool(self.state_dither or self.weight_dither)

    def step(
        self, stored: Arrays, g: Array, p: Array | None = None, first: ArrayLike = 0
    ) -> Stepped:
        """The update for weights `p`, and what to store in place of `stored`.

        `first` is the position of the first element, so a part of a leaf draws the
        same noise as it would within the whole.
        """
        advance = functools.partial(_by_coordinate, self._advance, first=first)
        if self.on_the_fly:
            return self.finish(advance(stored, g), g, p, first)
        return self.finish(shapes.vectorized(advance, stored, g), g, p, first)

    def finish(
        self, stored: Arrays, g: Array, p: Array | None, first: ArrayLike
    ) -> Stepped:
        """The rest of `step`, once the new moments are `stored`.

        To read them unrounded it would need the old state too, which a donated step
        could then not overwrite.
        """
        update = _by_coordinate(self._descend, stored, g, p)
        if self.verdict:
            update = jnp.where(self.verdict.live, update, 0)
        if self.weight_dither and p is not None:
            noise = self.weight_dither.noise(g, first)
            return rounding.land(self.update_dtype, update, p, noise), stored
        return update.astype(self.update_dtype), stored

    def _advance(self, stored: Arrays, g: Array, first: ArrayLike) -> Arrays:
        old = self.format.load(stored, self.frame, self.dtype)
        new = self.formula.recurrence.advance(old, self._gradient(g))
        dither = self.state_dither
        noise = dither.noise(g, first) if dither else rounding.NEAREST
        words = self.format.store(new, self.new_frame, noise)
        words = tuple(x.astype(stored[0].dtype) for x in words)
        if not self.verdict:
            return words
        pairs = zip(words, stored, strict=True)
        return tuple(jnp.where(self.verdict.live, x, was) for x, was in pairs)

    def _descend(self, stored: Arrays, g: Array, p: Array | None) -> Array:
        g = self._gradient(g)
        new = self.format.reload(stored, self.new_frame, self.formula.recurrence, g)
        update = self.formula.update(new, g)
        if self.weight_decay is None or p is None:
            return update
        return update + self.weight_decay * p.astype(self.dtype)

    def _gradient(self, g: Array) -> Array:
        g = g.astype(self.dtype)
        return self.verdict.clipped(g) if self.verdict else g


class Jitted(NamedTuple):
    """A kernel whose methods are traced once for all arrays of one shape."""

    kernel: Kernel
    step: Method
    finish: Method

    @classmethod
    def of(cls, kernel: Kernel) -> "Jitted":
        step, finish = (
            jax.jit(functools.partial(_on_the_states_shards, method))
            for method in (kernel.step, kernel.finish)
        )
        return cls(kernel, step, finish)


def _on_the_states_shards(
    method: Method, stored: Arrays, g: Array, p: Array | None, first: ArrayLike
) -> Stepped:
    """On an explicit mesh the state may be split more finely, as in ZeRO."""
    target = next(filter(sharding.is_split, (stored[0], g, p)), None)
    if target is None:
        return method(stored, g, p, first)
    update, stored = method(*sharding.like(target, (stored, g, p)), first)
    return sharding.like(g if p is None else p, update), stored


def _by_coordinate[T](
    fn: Callable[..., T], stored: Arrays, *arrays: Array | None, **scalars: ArrayLike
) -> T:
    """Calls `fn`, on real and imaginary parts apart if the state is complex."""
    if not jnp.iscomplexobj(stored[0]):
        return fn(stored, *arrays, **scalars)
    # XLA would see through the pairing, and keep each part in a temporary.
    args = fences.opaque(stored), *arrays
    real, imag = (fn(*each(part, args), **scalars) for part in (jnp.real, jnp.imag))
    return each(lax.complex, real, imag)
