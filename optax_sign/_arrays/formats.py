"""The state formats: what each can hold, and how moments go in and out."""

import dataclasses
import functools
from typing import ClassVar, NoReturn, override

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from optax_sign._arrays import codes, fences, kinds
from optax_sign._arrays.kinds import Arrays
from optax_sign._arrays.rounding import (
    NEAREST,
    Noise,
    from_bits,
    round_mantissa,
    to_bits,
)
from optax_sign._arrays.rules import Momentum, MomentumAndPeak, Recurrence
from optax_sign._arrays.views import Floats, View, quotient

# The state's scalars that all leaves share, and that give their words a meaning.
type Frame = dict[str, Array]


@dataclasses.dataclass(frozen=True)
class Format:
    """Moments as floats, which is right for any recurrence."""

    def tracks(self, b1: float) -> bool:
        return True

    def first_frame(self, kept: Recurrence) -> Frame:
        return {}

    def next_frame(self, frame: Frame, kept: Recurrence) -> Frame:
        return {}

    def load(self, stored: Arrays, frame: Frame, dtype: DTypeLike) -> View:
        """The moments, in `dtype` at least."""
        return Floats(tuple(kinds.widened(x, dtype) for x in stored))

    def store(self, moments: Arrays, frame: Frame, noise: Noise) -> Arrays:
        return moments

    def reload(self, stored: Arrays, frame: Frame, kept: Recurrence, g: Array) -> View:
        """The moments that `kept` has just made from `g`, for the update to read."""
        return self.load(stored, frame, g.dtype)

    def idle(self, stored: Arrays, old: Frame, new: Frame) -> Arrays:
        """What is stored after a step without a gradient."""
        return stored


@dataclasses.dataclass(frozen=True)
class Packed(Format):
    """One integer per element. It relies on how its moments change."""

    holds: ClassVar[type[Recurrence]]  # This very class: a subclass may differ.
    word: np.dtype
    max_b1: float  # Beyond it, the rounding would swamp what a step adds to `m`.

    @override
    def tracks(self, b1: float) -> bool:
        # float32(0.99), which inject_hyperparams passes, is a little above 0.99.
        return b1 <= self.max_b1 + 1e-7


@dataclasses.dataclass(frozen=True)
class PackedMomentum(Packed):
    """`m` as one small float."""

    holds = Momentum
    code: codes.Signed

    @override
    def load(self, stored: Arrays, frame: Frame, dtype: DTypeLike) -> View:
        return Floats((self.code.decode(stored[0].astype(jnp.uint32)).astype(dtype),))

    @override
    def store(self, moments: Arrays, frame: Frame, noise: Noise) -> Arrays:
        return (self.code.encode(_quantizable(moments[0]), noise),)

    @override
    def reload(self, stored: Arrays, frame: Frame, kept: Recurrence, g: Array) -> View:
        # A code may have no room for NaN or inf.
        m = jnp.where(jnp.isfinite(g), self.load(stored, frame, g.dtype).m, g)
        signed = self.code.peek(stored[0].astype(jnp.uint32)).astype(g.dtype)
        return _SignedView((m,), signed)


@dataclasses.dataclass(frozen=True)
class _SignedView(Floats):
    signed: Array  # It has the sign of `m`, and is quicker to decode.

    @override
    def agreement(self, g: Array) -> Array:
        return Floats((self.signed,)).agreement(g)


@dataclasses.dataclass(frozen=True)
class _RatioView(View):
    """`v = w * scale` and `m = r * (v + eps)`."""

    r: Array
    quick_r: Array  # The same, but for what is too small to outlast the step.
    w: Array
    scale: Array
    eps: Array

    @property
    def moments(self) -> Arrays:
        v = self.w * self.scale
        return self.r * (v + self.eps), v

    @override
    def decayed(self, b1: Array, b2: Array) -> tuple[Array, Array]:
        # The scalars take the decay, which saves two products.
        b1_m = self.r * (self.w * (b1 * self.scale) + b1 * self.eps)
        return b1_m, self.w * (b2 * self.scale)

    @override
    def agreement(self, g: Array) -> Array:
        return Floats((self.quick_r,)).agreement(g)

    @override
    def ratio(self, eps: Array) -> Array:
        return self.quick_r if eps is self.eps else super().ratio(eps)

    @override
    def mixed_ratio(self, a: Array, b: Array, g: Array, eps: Array) -> Array:
        # A stored `v` is below `abs(g)` by its rounding at most, unless out of range.
        # `cheap`'s bounds would read the quotient twice, so jax 0.7 would store it.
        fresh = jnp.clip(quotient(g, self.v, eps), -1.125, 1.125)
        return a * self.ratio(eps) + b * fresh


@dataclasses.dataclass(frozen=True)
class PackedPeak(Packed):
    """`r = m / (v + mu_eps)` in the low half of a word, and `w = v / nu_scale` above.

    The scale takes the decay by `b2`, so `w` changes only at a new peak, and its
    rounding errors never add up.
    """

    holds = MomentumAndPeak
    ratio: codes.Signed
    peak: codes.Unsigned

    @override
    def first_frame(self, kept: Recurrence) -> Frame:
        assert isinstance(kept, MomentumAndPeak)
        # A copy, or a donated state would share a buffer with an injected eps.
        return {"nu_scale": jnp.float32(2), "mu_eps": jnp.copy(kept.eps)}

    @override
    def next_frame(self, frame: Frame, kept: Recurrence) -> Frame:
        assert isinstance(kept, MomentumAndPeak)
        # Dropping the exponent keeps it in [1, 2), so `w` only ever halves.
        decayed = to_bits(frame["nu_scale"] * kept.b2)
        scale = from_bits((decayed & 0x007FFFFF) | 0x3F800000)
        return self.first_frame(kept) | {"nu_scale": scale}

    @override
    def load(self, stored: Arrays, frame: Frame, dtype: DTypeLike) -> _RatioView:
        word = stored[0].astype(jnp.uint32)
        w, unit = codes.decode_peak(self.peak, word >> self.peak.bits)
        ratios = self.ratio.decode(word), self.ratio.peek(word)
        parts = *ratios, w, unit * frame["nu_scale"], frame["mu_eps"]
        return _RatioView(*(x.astype(dtype) for x in parts))

    @override
    def store(self, moments: Arrays, frame: Frame, noise: Noise) -> Arrays:
        m, v = map(_quantizable, moments)
        w = round_mantissa(v * (1 / frame["nu_scale"]), self.peak.mantissa, NEAREST)
        # Dividing by v as rounded lets `load` recover m; dividing by it before it
        # saturates keeps the step bounded outside the code's range.
        r = quotient(m, w * frame["nu_scale"], frame["mu_eps"])
        high = codes.encode_peak(self.peak, w).astype(self.word) << self.peak.bits
        return (high | self.ratio.encode(r, noise).astype(self.word),)

    @override
    def reload(self, stored: Arrays, frame: Frame, kept: Recurrence, g: Array) -> View:
        assert isinstance(kept, MomentumAndPeak)
        # The frame has a copy of this `eps`. With the original, `ratio` can know it.
        return dataclasses.replace(self.load(stored, frame, g.dtype), eps=kept.eps)

    @functools.partial(jax.jit, static_argnums=0)
    @override
    def idle(self, stored: Arrays, old: Frame, new: Frame) -> Arrays:
        """The same moments, to a quarter: as the scale falls, `w` rises against it.

        Words are rewritten only when the scale enters another quarter of its octave,
        or `eps` changes.
        """
        before, after = (to_bits(f["nu_scale"]) >> 21 & 3 for f in (old, new))
        quarters = before.astype(jnp.int32) - after.astype(jnp.int32)

        def raised(stored: Arrays) -> Arrays:
            word, bits = stored[0], self.peak.bits
            high = codes.raise_peak(self.peak, word >> bits, quarters)
            return (high << bits | word & (2**bits - 1),)

        def with_new_eps(stored: Arrays) -> Arrays:
            view = self.load(stored, new | {"mu_eps": old["mu_eps"]}, jnp.float32)
            return self.store(view.moments, new, NEAREST)

        stored = fences.in_place_if(quarters != 0, raised, stored)
        return fences.in_place_if(old["mu_eps"] != new["mu_eps"], with_new_eps, stored)


@jax.custom_jvp
def _quantizable(x: Array) -> Array:
    """Casts to float32, and refuses the derivative that integer codes would zero."""
    return x.astype(jnp.float32)


@_quantizable.defjvp
def _refuse_derivative(primals: Arrays, tangents: Arrays) -> NoReturn:
    raise TypeError(
        "Compact optimizer state holds integers and cannot be differentiated; "
        "use state_format='full'."
    )


_U8, _U16, _U32 = map(np.dtype, ("uint8", "uint16", "uint32"))
FULL = Format()
MOMENTUM_16 = PackedMomentum(_U16, 0.99, codes.MOMENTUM_16)
MOMENTUM_8 = PackedMomentum(_U8, 0.95, codes.MOMENTUM_8)
PEAK_16 = PackedPeak(_U32, 0.99, codes.RATIO_16, codes.PEAK_16)
PEAK_8 = PackedPeak(_U16, 0.95, codes.RATIO_8, codes.PEAK_8)
