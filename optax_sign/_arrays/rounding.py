"""Noise for any part of a leaf, and the rounding of float32 values to fewer bits."""

import functools
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax
from jax.typing import ArrayLike

from optax_sign._arrays import cheap
from optax_sign._arrays.kinds import Arrays

type Noise = Array | np.uint32

MANTISSA_BITS = 23
# Added ahead of a truncation, this noise rounds to nearest.
NEAREST = np.uint32(1 << 31)
# Roundings that follow one another must not share their noise.
STATE_STREAM, WEIGHT_STREAM, CHAIN_STREAM = range(3)


@jax.jit  # On jax 0.7, a constant array in the caller's `jit` would break its refs.
def _stride(choice: Array) -> Array:
    """One of 28 factors for a gradient's bits, which all spread nearby values evenly.

    With a fresh state or a saturated count only the gradient varies, over few values.
    A factor drawn freely may crowd their noise together, and so does a stronger hash.
    These act as the golden ratio does: neighbours in bfloat16 are 8 strides apart,
    which makes a share of 2**32 whose continued fraction soon turns into all ones.
    """
    golden = (math.sqrt(5) - 1) / 2
    heads = itertools.product(range(2, 9), (1, 2), (1, 2))
    shares = np.array([1 / (a + 1 / (b + 1 / (c + golden))) for a, b, c in heads])
    strides = ((np.arange(shares.size) % 8 + shares) / 8 * 2**32).astype(np.uint32)
    return jnp.asarray(strides)[choice % strides.size]


class Dither(NamedTuple):
    """One step's noise, from each element's position and the bits of its gradient.

    The three numbers are drawn anew at each step. That makes this a multiply-shift
    hash, whose top bits are uniform, and independent for any two positions. Restarted,
    partitioned and vmapped runs share their positions, so it is their gradients that
    set their noise apart. Replicas have the same gradients, and so the same noise.
    """

    slope: Array
    start: Array
    stride: Array

    @classmethod
    def draw(cls, count: Array, stream: int, seed: ArrayLike) -> "Dither":
        salt = _mix(_mix(jnp.asarray(seed).astype(jnp.uint32)) + (2 * stream + 1))
        start = _mix(count.astype(jnp.uint32) + salt)
        return cls(_mix(start + salt) | 1, start, _stride(start))

    def noise(self, g: Array, first: ArrayLike) -> Array:
        """The noise for each element of `g`, whose positions count up from `first`."""
        position = self.start + first
        # An iota per axis shards like the leaf; a reshaped flat one would not.
        for axis in range(g.ndim):
            size = uint32(math.prod(g.shape[axis + 1 :]))
            position += size * lax.broadcasted_iota(jnp.uint32, g.shape, axis)
        # The square keeps an unlucky slope from crowding the positions together.
        return (self.slope + (position << 12)) * position + self.stride * top_bits(g)


def top_bits(g: Array) -> Array:
    """19 bits, which hold any half-precision value.

    They are seldom touched by the order in which a device sums a float32.
    """
    return to_bits(lax.stop_gradient(g).astype(jnp.float32)) >> 13


def first_position(leaf: int, p: Array | None, layer: Array | None) -> ArrayLike:
    """That of a leaf's first element, or of the `layer` of it that `p` is.

    Strides of the golden ratio spread the leaves' positions evenly.
    """
    first = uint32(leaf * 0x9E3779B9)
    if layer is None or p is None:
        return first
    return first + layer.astype(jnp.uint32) * uint32(p.size)


def uint32(size: int) -> ArrayLike:
    """A size, which may be huge or symbolic, mod 2**32."""
    if export.is_symbolic_dim(size):
        return jnp.asarray(size).astype(jnp.uint32)
    return np.uint32(size % 2**32)


def to_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.uint32)


def from_bits(bits: ArrayLike) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def rounded_bits(x: Array, keep: int, noise: Noise) -> Array:
    """The top bits of finite float32 values, rounded to `keep` bits of mantissa.

    A float's bits grow with its magnitude, so adding uniform noise to the bits
    that are dropped carries into the rest with just the chance that avoids bias.
    """
    drop = MANTISSA_BITS - keep
    return (to_bits(x) + (noise >> (32 - drop))) >> drop


def round_mantissa(x: Array, keep: int, noise: Noise) -> Array:
    return from_bits(rounded_bits(x, keep, noise) << (MANTISSA_BITS - keep))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def land(dtype: np.dtype, update: Array, param: Array, noise: Array) -> Array:
    """An update of `dtype` that takes `param` to a stochastic rounding of the sum."""
    info = jnp.finfo(param.dtype)
    u, p = update.astype(jnp.float32), param.astype(jnp.float32)
    total = p + u
    # Out of range, `u` stays as it came: NaN and inf pass, and rounding adds none.
    if param.dtype == jnp.float16:
        # Subnormals are spaced like the lowest normal octave, so round them there.
        tiny = float(info.tiny)
        lift = jnp.where(abs(total) < tiny, jnp.copysign(tiny, total), 0)
        target = round_mantissa(total + lift, info.nmant, noise) - lift
        in_range = (abs(total) <= float(info.max)) & (abs(u) <= float(info.max) / 2)
    else:
        target = round_mantissa(total, info.nmant, noise)
        in_range = abs(total) <= float(info.max) / 4
    return cheap.cast_where(in_range, target - p, u, dtype)


@land.defjvp
def _straight_through(
    dtype: np.dtype, primals: Arrays, tangents: Arrays
) -> tuple[Array, Array]:
    return land(dtype, *primals), tangents[0].astype(dtype)


def _mix(x: Array) -> Array:
    """MurmurHash3's finaliser: a bijection in which each bit flips half the others."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
