"""Small floats: how one float32 value becomes 8 or 16 bits, and comes back.

These layouts are in users' checkpoints. docs/checkpoints.md spells them out.

A stored word must come from an `|` of two arrays. XLA on CPU does not recompute
such an operation, so the pass over the parameters reads the new word. After a
last cast or shift it would redo the encoding, from a copy of the old word.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_sign._arrays import cheap
from optax_sign._arrays.rounding import (
    MANTISSA_BITS,
    NEAREST,
    Noise,
    from_bits,
    rounded_bits,
    to_bits,
)

_SIGN = np.uint32(1 << 31)
_NAN = np.uint32(0x7FC00000)


class Unsigned(NamedTuple):
    """A slice of a float32's bits, with the exponent counted from `origin`."""

    bits: int
    mantissa: int
    origin: int

    def encode(self, x: Array, noise: Noise) -> Array:
        """The code of `x`, as an int32 that is not yet clipped."""
        code = rounded_bits(x, self.mantissa, noise)
        return code.astype(jnp.int32) - ((self.origin + 127) << self.mantissa)

    def decode(self, code: Array) -> Array:
        bits = code << (MANTISSA_BITS - self.mantissa)
        return from_bits(bits + ((self.origin + 127) << MANTISSA_BITS))


class Signed(NamedTuple):
    """A codec from float32 and noise to the low bits of an integer, and back.

    `peek` decodes only what the update needs: a ratio, or the sign of a momentum.
    """

    encode: Callable[[Array, Noise], Array]
    decode: Callable[[Array], Array]
    peek: Callable[[Array], Array]


def _sign_bit(x: Array, bits: int) -> Array:
    return (to_bits(x) & _SIGN) >> (32 - bits)


# AdaMax's v. The 16-bit code has float32's own exponent.
PEAK_16 = Unsigned(bits=16, mantissa=8, origin=-127)
PEAK_8 = Unsigned(bits=8, mantissa=2, origin=-36)


def encode_peak(layout: Unsigned, w: Array) -> Array:
    # Moving the exponent by a product, not by a sum of bits, keeps 0 at code 0.
    moved = w * 2.0 ** -(layout.origin + 127)
    code = to_bits(moved) >> (MANTISSA_BITS - layout.mantissa)
    return code if layout == PEAK_16 else jnp.minimum(code, 2**layout.bits - 1)


def decode_peak(layout: Unsigned, code: Array) -> tuple[Array, float]:
    """`w`, as two factors."""
    return layout._replace(origin=-127).decode(code), 2.0 ** (layout.origin + 127)


def raise_peak(layout: Unsigned, code: Array, quarters: Array) -> Array:
    """The code `quarters / 4` octaves higher. Zero, inf and NaN stay as they are."""
    wide = code.astype(jnp.int32)
    low, top = 1 << layout.mantissa, 0xFEFF if layout == PEAK_16 else 0xFF
    moved = jnp.clip(wide + (quarters << (layout.mantissa - 2)), low, top)
    return jnp.where((wide < low) | (wide > top), code, moved.astype(code.dtype))


# A float16 of 256 * r, as r is often far below 1 and seldom above it.
def _encode_ratio_16(r: Array, noise: Noise) -> Array:
    top = float(jnp.finfo(jnp.float16).max)
    half = cheap.maximum(-top, cheap.minimum(top, 256 * r)).astype(jnp.float16)
    return lax.bitcast_convert_type(half, jnp.uint16)


def _peek_ratio_16(code: Array) -> Array:
    half = lax.bitcast_convert_type(code.astype(jnp.uint16), jnp.float16)
    return half.astype(jnp.float32) / 256


def _decode_ratio_16(code: Array) -> Array:
    # A subnormal, rounded to nearest, would never decay to 0.
    return jnp.where(code & 0x7C00 == 0, 0, _peek_ratio_16(code))


# It holds |r| + 2**origin. That is linear near 0, so rounding has no bias there.
_RATIO_8 = Unsigned(bits=7, mantissa=3, origin=-15)
_LIFT_8 = 2.0**_RATIO_8.origin
_TOP_8 = 1.75  # Code 126. The one above it is NaN's.


def _encode_ratio_8(r: Array, noise: Noise) -> Array:
    # Only through its bits: on jax 0.7, a quotient with two users gets a temporary.
    magnitude = from_bits(to_bits(r) & ~_SIGN)
    lifted = cheap.minimum(_TOP_8 - _LIFT_8, magnitude) + _LIFT_8
    code = jnp.minimum(_RATIO_8.encode(lifted, noise), 127)
    return code.astype(jnp.uint32) | _sign_bit(r, 8)


def _decode_ratio_8(code: Array) -> Array:
    lifted = _RATIO_8.decode(code & 127)
    magnitude = jnp.where(lifted > _TOP_8, _NAN, to_bits(lifted - _LIFT_8))
    return from_bits(magnitude | ((code << 24) & _SIGN))


def _encode_momentum_16(m: Array, noise: Noise) -> Array:
    # A bfloat16. The minimum keeps a NaN of all ones from carrying over into 0.
    magnitude = from_bits(jnp.minimum(to_bits(m) & ~_SIGN, _NAN))
    code = rounded_bits(magnitude, 7, NEAREST)
    return code.astype(jnp.uint16) | _sign_bit(m, 16).astype(jnp.uint16)


def _decode_momentum_16(code: Array) -> Array:
    return from_bits(code << 16)


# Code 1 is a bare sign, for all that is too small: a true smallest magnitude would
# never decay, and would outvote smaller gradients for ever.
_MOMENTUM_8 = Unsigned(bits=7, mantissa=1, origin=-41)


def _encode_momentum_8(m: Array, noise: Noise) -> Array:
    code = _MOMENTUM_8.encode(abs(m), noise)
    code = jnp.where(abs(m) > 0, jnp.clip(code, 1, 127), 0)  # A NaN starts afresh.
    return code.astype(jnp.uint8) | _sign_bit(m, 8).astype(jnp.uint8)


def _peek_momentum_8(code: Array) -> Array:
    """Has the right sign, and the right value for 0 and for a bare sign, 2**-125."""
    return from_bits(code << 24)


def _decode_momentum_8(code: Array) -> Array:
    bare = _peek_momentum_8(code)
    # A signed shift puts the magnitude in place and keeps the sign, in one step.
    bits = lax.shift_right_arithmetic(to_bits(bare), np.uint32(2)) & (_SIGN | 127 << 22)
    value = from_bits(bits + ((_MOMENTUM_8.origin + 127) << MANTISSA_BITS))
    return jnp.where(code & 126 == 0, bare, value)


RATIO_16 = Signed(_encode_ratio_16, _decode_ratio_16, _peek_ratio_16)
RATIO_8 = Signed(_encode_ratio_8, _decode_ratio_8, _decode_ratio_8)
MOMENTUM_16 = Signed(_encode_momentum_16, _decode_momentum_16, _decode_momentum_16)
MOMENTUM_8 = Signed(_encode_momentum_8, _decode_momentum_8, _peek_momentum_8)
