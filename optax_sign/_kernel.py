"""One step of an array, or a part of one: load, accumulate, store, update, round."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from optax_sign import _rounding, _xla
from optax_sign._rounding import Dither
from optax_sign._rules import Formula
from optax_sign._storage import Format, Frame
from optax_sign._xla import Arrays


class Verdict(NamedTuple):
    """What a guard made of a gradient."""

    live: Array  # If False, the step changes nothing.
    factors: Arrays  # They clip it, one after the other.

    def clipped(self, g: Array) -> Array:
        for factor in self.factors:
            g *= factor.astype(g.dtype)
        return g


class Kernel(NamedTuple):
    """What all arrays share in one step. Each part that is None is left out."""

    dtype: Any  # Of the arithmetic, and of the formula's scalars.
    update_dtype: Any
    formula: Formula
    format: Format
    frame: Frame
    new_frame: Frame
    weight_decay: Array | None = None  # With the learning rate and its sign.
    state_dither: Dither | None = None
    weight_dither: Dither | None = None
    verdict: Verdict | None = None

    def step(
        self, stored: Arrays, g: Array, p: Array | None = None, first: ArrayLike = 0
    ) -> tuple[Array, Arrays]:
        """The update for weights `p`, and what to store in place of `stored`.

        `first` is the position of the first element, so a part of a leaf draws the
        same noise as it would within the whole.
        """
        advance = functools.partial(_by_coordinate, self._advance, first=first)
        return self.finish(_xla.in_long_rows(advance, stored, g), g, p, first)

    def finish(
        self, stored: Arrays, g: Array, p: Array | None, first: ArrayLike
    ) -> tuple[Array, Arrays]:
        """The rest of `step`, once the new moments are `stored`.

        To read them unrounded it would need the old state too, which a donated step
        could then not overwrite.
        """
        update = _by_coordinate(self._descend, stored, g, p)
        if self.verdict:
            update = jnp.where(self.verdict.live, update, 0)
        if self.weight_dither and p is not None:
            noise = self.weight_dither.noise(g, first)
            return _rounding.land(self.update_dtype, update, p, noise), stored
        return update.astype(self.update_dtype), stored

    def _advance(self, stored: Arrays, g: Array, first: ArrayLike) -> Arrays:
        old = self._widen(self.format.load(stored, self.frame))
        new = self.formula.accumulate(old, self._gradient(g))
        dither = self.state_dither
        noise = dither.noise(g, first) if dither else _rounding.NEAREST
        words = self.format.store(new, self.new_frame, noise)
        words = tuple(x.astype(stored[0].dtype) for x in words)
        if not self.verdict:
            return words
        return jax.tree.map(
            functools.partial(jnp.where, self.verdict.live), words, stored
        )

    def _descend(self, stored: Arrays, g: Array, p: Array | None) -> Array:
        new, p = self._widen((self.format.load(stored, self.new_frame), p))
        g = self._gradient(g)
        if self.format.word is not None:  # A code may have no room for NaN or inf.
            new = new._replace(m=jnp.where(jnp.isfinite(g), new.m, g))
        update = self.formula.update(new, g)
        return update if self.weight_decay is None else update + self.weight_decay * p

    def _gradient(self, g: Array) -> Array:
        return self.verdict.clipped(self._widen(g)) if self.verdict else self._widen(g)

    def _widen(self, arrays: Any) -> Any:
        return jax.tree.map(lambda x: x.astype(self.dtype), arrays)


def _by_coordinate(
    fn: Callable[..., Any], stored: Arrays, *arrays: Any, **scalars: Any
) -> Any:
    """Calls `fn`, on real and imaginary parts apart if the state is complex."""
    if not jnp.iscomplexobj(stored[0]):
        return fn(stored, *arrays, **scalars)
    # XLA would see through the pairing, and keep each part in a temporary.
    arrays = (_xla.opaque(stored), *arrays)
    parts = (
        fn(*jax.tree.map(part, arrays), **scalars) for part in (jnp.real, jnp.imag)
    )
    return jax.tree.map(lax.complex, *parts)
