"""The state formats: what each keeps per parameter, and how moments go in and out."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn, TypeGuard, override

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from optax_sign import _checks, _codes, _xla
from optax_sign._rounding import NEAREST, Noise, from_bits, round_mantissa, to_bits
from optax_sign._rules import LeafMoments
from optax_sign._xla import Arrays

# The state's scalars that all leaves share, and that give their words a meaning.
Frame = dict[str, Array]


# Each format has keys of its own, so that no checkpoint opens as another.
class AdamaxState(NamedTuple):
    count: Array  # type: ignore[assignment]
    mu: optax.Updates
    nu: optax.Updates


class Adamax16State(NamedTuple):
    count: Array  # type: ignore[assignment]
    mu_nu_16bit: optax.Updates
    nu_scale: Array
    mu_eps: Array


class Adamax8State(NamedTuple):
    count: Array  # type: ignore[assignment]
    mu_nu_8bit: optax.Updates
    nu_scale: Array
    mu_eps: Array


class SignState(NamedTuple):
    count: Array  # type: ignore[assignment]
    mu: optax.Updates


class Sign16State(NamedTuple):
    count: Array  # type: ignore[assignment]
    mu_16bit: optax.Updates


class Sign8State(NamedTuple):
    count: Array  # type: ignore[assignment]
    mu_8bit: optax.Updates


@dataclasses.dataclass(frozen=True)
class Format:
    """Moments stored as they are. Subclasses pack them into one word per element."""

    state: Any
    trees: tuple[str, ...]  # The state's fields that are shaped like the parameters.
    moments: tuple[str, ...]
    max_b1: float = 1.0
    word: np.dtype | None = None

    def zeros(self, name: str, param: Any) -> Arrays:
        """A parameter's state before its first gradient; see also `is_trained`."""
        dtype = jax.typeof(param).dtype  # As jit sees it: float64 may become float32.
        if not jnp.issubdtype(dtype, jnp.inexact):
            return tuple(_xla.zeros_like(param, bool) for _ in self.trees)
        if jnp.issubdtype(dtype, jnp.floating):
            _checks.floating(name, jax.typeof(param))
        dtype = _checks.widest(dtype, jnp.float32)
        if self.word is not None and dtype != jnp.float32:
            raise TypeError(
                f"{name} has dtype {dtype}, but compact moments are real and have "
                "float32's range at most. Use state_format='full'."
            )
        return tuple(_xla.zeros_like(param, self.word or dtype) for _ in self.trees)

    def check(self, name: str, stored: Arrays) -> None:
        """Refuses a trained leaf's state if it was cast to something narrower."""
        for field, x in zip(self.trees, stored, strict=True):
            _checks.uncast(f"state.{field}{name}", x, self.word)

    def next_frame(self, frame: Frame | None, hyper: Mapping[str, Array]) -> Frame:
        """The frame one step after `frame`, or the first one."""
        return {}

    def load(self, stored: Arrays, frame: Frame) -> LeafMoments:
        return LeafMoments(*stored)

    def store(self, moments: LeafMoments, frame: Frame, noise: Noise) -> Arrays:
        return tuple(x for x in (moments.m, moments.v) if x is not None)

    def idle(self, stored: Arrays, old: Frame, new: Frame) -> Arrays:
        """What is stored after a step without a gradient."""
        return stored


@dataclasses.dataclass(frozen=True, kw_only=True)
class PackedMomentum(Format):
    """`m` as one small float."""

    code: _codes.Signed

    @override
    def load(self, stored: Arrays, frame: Frame) -> LeafMoments:
        word = stored[0].astype(jnp.uint32)
        sign = _xla.sign(self.code.peek(word))
        return LeafMoments(self.code.decode(word), stored_sign=sign)

    @override
    def store(self, moments: LeafMoments, frame: Frame, noise: Noise) -> Arrays:
        return (self.code.encode(_quantizable(moments.m), noise),)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PackedAdamax(Format):
    """`r = m / (v + mu_eps)` in the low half of a word, and `w = v / nu_scale` above.

    The scale takes the decay by `b2`, so `w` changes only at a new peak, and its
    rounding errors never add up.
    """

    ratio: _codes.Signed
    peak: _codes.Unsigned

    @override
    def next_frame(self, frame: Frame | None, hyper: Mapping[str, Array]) -> Frame:
        scale = jnp.float32(2)
        if frame is not None:
            # Dropping the exponent keeps it in [1, 2), so `w` only ever halves.
            decayed = to_bits(frame["nu_scale"] * hyper["b2"])
            scale = from_bits((decayed & 0x007FFFFF) | 0x3F800000)
        # A copy, or a donated state would share a buffer with an injected eps.
        return {"nu_scale": scale, "mu_eps": jnp.copy(hyper["eps"])}

    @override
    def load(self, stored: Arrays, frame: Frame) -> LeafMoments:
        word = stored[0].astype(jnp.uint32)
        w, unit = _codes.decode_peak(self.peak, word >> self.peak.bits)
        scale, eps = unit * frame["nu_scale"], frame["mu_eps"]
        decay = jax.tree_util.Partial(_decayed, self.ratio.decode(word), w, scale, eps)
        r = self.ratio.peek(word)
        m, v = decay(1, 1)
        return LeafMoments(m, v, _xla.sign(r), stored_ratio=r, stored_decay=decay)

    @override
    def store(self, moments: LeafMoments, frame: Frame, noise: Noise) -> Arrays:
        m, v = _quantizable(moments.m), _quantizable(moments.v)
        w = round_mantissa(v * (1 / frame["nu_scale"]), self.peak.mantissa, NEAREST)
        # Dividing by v as rounded lets `load` recover m; dividing by it before it
        # saturates keeps the step bounded outside the code's range.
        r = LeafMoments(m, w * frame["nu_scale"]).ratio(frame["mu_eps"])
        high = _codes.encode_peak(self.peak, w).astype(self.word) << self.peak.bits
        return (high | self.ratio.encode(r, noise).astype(self.word),)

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
            high = _codes.raise_peak(self.peak, word >> bits, quarters)
            return (high << bits | word & (2**bits - 1),)

        def with_new_eps(stored: Arrays) -> Arrays:
            moments = self.load(stored, new | {"mu_eps": old["mu_eps"]})
            return self.store(moments, new, NEAREST)

        stored = _xla.in_place_if(quarters != 0, raised, stored)
        return _xla.in_place_if(old["mu_eps"] != new["mu_eps"], with_new_eps, stored)


def _decayed(
    r: Array, w: Array, scale: Array, eps: Array, b1: Array, b2: Array
) -> tuple[Array, Array]:
    """`b1 * m` and `b2 * v`. The scalars take the decay, which saves two products."""
    return r * (w * (b1 * scale) + b1 * eps), w * (b2 * scale)


def is_trained(stored: Arrays | None) -> TypeGuard[Arrays]:
    """False for None, and for the bools that `zeros` gives a non-float parameter."""
    return stored is not None and stored[0].dtype != bool


@jax.custom_jvp
def _quantizable(x: Array) -> Array:
    """Casts to float32, and refuses the derivative that integer codes would zero."""
    return x.astype(jnp.float32)


@_quantizable.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> NoReturn:
    raise TypeError(
        "Compact optimizer state holds integers and cannot be differentiated; "
        "use state_format='full'."
    )


_U8, _U16, _U32 = map(np.dtype, ("uint8", "uint16", "uint32"))
_MU, _MU_NU = ("mu",), ("mu", "nu")
ADAMAX = {
    "full": Format(AdamaxState, _MU_NU, _MU_NU),
    "16bit": PackedAdamax(
        Adamax16State,
        ("mu_nu_16bit",),
        _MU_NU,
        0.99,
        _U32,
        ratio=_codes.RATIO_16,
        peak=_codes.PEAK_16,
    ),
    "8bit": PackedAdamax(
        Adamax8State,
        ("mu_nu_8bit",),
        _MU_NU,
        0.95,
        _U16,
        ratio=_codes.RATIO_8,
        peak=_codes.PEAK_8,
    ),
}
MOMENTUM = {
    "full": Format(SignState, _MU, _MU),
    "16bit": PackedMomentum(
        Sign16State, ("mu_16bit",), _MU, 0.99, _U16, code=_codes.MOMENTUM_16
    ),
    "8bit": PackedMomentum(
        Sign8State, ("mu_8bit",), _MU, 0.95, _U8, code=_codes.MOMENTUM_8
    ),
}
BY_STATE = {fmt.state: fmt for fmt in (*ADAMAX.values(), *MOMENTUM.values())}


def choose(family: dict[str, Format], name: str, b1: float | None) -> Format:
    """The format called `name`, unless its rounding would swamp this `b1`."""
    _checks.one_of("state_format", name, family)
    # float32(0.99), which inject_hyperparams passes, is a little above 0.99.
    able = [key for key, fmt in family.items() if (b1 or 0) <= fmt.max_b1 + 1e-7]
    if name not in able:
        raise ValueError(
            f"b1={b1} is beyond state_format={name!r}, which tracks b1 up to "
            f"{family[name].max_b1}; use state_format={able[-1]!r}."
        )
    return family[name]
