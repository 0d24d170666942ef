"""Errors for bad dtypes, shapes and hyper-parameters."""

import contextlib
import functools
import math
import numbers
import traceback
from collections.abc import Callable, Collection, Iterator
from typing import NoReturn, cast

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike

from optax_sign._arrays import kinds
from optax_sign._arrays.kinds import ARRAY, Leaf, Shaped

type _Range = tuple[str, Callable[[float], bool]]
_FINITE: _Range = ("finite", lambda x: True)
_AT_LEAST_0: _Range = ("finite and at least 0", lambda x: x >= 0)
_ABOVE_0: _Range = ("finite and above 0", lambda x: x > 0)
_FROM_0_TO_1: _Range = ("in [0, 1]", lambda x: 0 <= x <= 1)
_RANGES: dict[str, _Range] = {
    "b1": ("in [0, 1)", lambda x: 0 <= x < 1 - 2**-25),  # Below 1 in float32 too.
    "b2": _FROM_0_TO_1,
    "base": _ABOVE_0,
    "caution": _FROM_0_TO_1,
    "count": (
        "a whole number from 0 to 2**31 - 1",
        lambda x: 0 <= x < 2**31 and x % 1 == 0,
    ),
    "decay_steps": _ABOVE_0,
    "eps": _AT_LEAST_0,
    "every": ("a whole number from 1", lambda x: x >= 1 and x % 1 == 0),
    "init_value": _AT_LEAST_0,
    "initial_variance": _AT_LEAST_0,
    "learning_rate": _AT_LEAST_0,
    "max_norm": _ABOVE_0,
}


def jit[**P, T](fn: Callable[P, T], statics: int = 0, name: str = "") -> Callable[P, T]:
    """`jax.jit` of a function that checks its arguments, of which the first are static.

    Checks run while tracing, so a repeat costs nothing. But a trace that skipped them,
    after `chex.disable_asserts()`, must not be reused once they are back on.
    """

    def traced(checking: bool, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return fn(*args, **kwargs)

    traced.__name__ = name or fn.__name__
    jitted = jax.jit(traced, static_argnums=range(1 + statics))

    @functools.wraps(fn)  # So that it is pickled by name.
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        result: T = jitted(_enabled(), *args, **kwargs)
        return result

    return call


def _enabled() -> bool:
    try:
        chex.assert_scalar_positive(0)
    except AssertionError as error:
        # chex keeps the error in a frame that the error refers to. That cycle would
        # hold every caller's arrays until the garbage collector next ran.
        traceback.clear_frames(error.__traceback__)
        return True
    return False


@contextlib.contextmanager
def _worded(kind: type[Exception], message: str) -> Iterator[None]:
    """Turns a failed chex assertion into an error that names the leaf and the fix."""
    try:
        yield
    except AssertionError as error:
        raise kind(message) from error


def array(name: str, x: object) -> None:
    if not isinstance(x, ARRAY):
        fix = (
            " Pass its todense(), or for some rows of a table, update's `rows`."
            if kinds.is_sparse(x)
            else ""
        )
        raise TypeError(
            f"{name} must be a dense JAX or NumPy array; got {type(x).__name__}.{fix}"
        )


def dtype(name: str, x: Shaped, expected: DTypeLike, fix: str) -> None:
    """`expected` is a dtype, or `float` or `int` for any of that kind."""
    with _worded(TypeError, f"{name} has dtype {x.dtype}; {fix}"):
        chex.assert_type(x, expected)


def floating(name: str, x: Shaped) -> None:
    fix = "it must be float16, bfloat16, float32 or float64."
    dtype(name, x, float, fix)
    if jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 2:
        raise TypeError(f"{name} has dtype {x.dtype}; {fix}")


def uncast(name: str, x: Shaped, expected: DTypeLike | None = None) -> None:
    """Checks that a part of the state is of the `expected` dtype, or a wide float."""
    fix = "do not cast the optimizer's state. For a smaller one, set state_format."
    dtype(name, x, expected or kinds.widest(x.dtype, jnp.float32), fix)


def shape(name: str, x: Shaped, other_name: str, expected: tuple[int, ...]) -> None:
    message = (
        f"{name} has shape {x.shape} but {other_name} has shape {expected}; "
        "they must be equal, as nothing is broadcast."
    )
    with _worded(ValueError, message):
        chex.assert_equal_shape([x, jax.ShapeDtypeStruct(expected, bool)])


def like(name: str, x: Leaf, other_name: str, other: Shaped) -> None:
    """Checks for a float array of the shape of `other`, complex only if that is."""
    array(name, x)
    shape(name, x, other_name, other.shape)
    if not (jnp.iscomplexobj(x) and jnp.iscomplexobj(other)):
        floating(name, x)


def one_of(name: str, value: object, allowed: Collection[str]) -> None:
    if not isinstance(value, str) or value not in allowed:
        names = ", ".join(map(repr, allowed))
        raise ValueError(f"{name} must be one of {names}; got {value!r}.")


def scalar(name: str, value: object) -> complex | None:
    """Checks for a number or a one-element array. Returns it, or None if traced."""
    if isinstance(value, ARRAY):
        message = f"{name} must have one element; got shape {value.shape}."
        with _worded(ValueError, message):
            chex.assert_size(value, 1)
        return None if kinds.is_traced(value) else np.asarray(value).item()
    if not isinstance(value, numbers.Real):
        raise TypeError(
            f"{name} must be a real number or a one-element array; "
            f"got {type(value).__name__}."
        )
    return float(value)


def operator_scalar(name: str, value: object) -> complex | None:
    """Like `scalar`, but an array must be a float one."""
    if isinstance(value, numbers.Real):
        return float(value)
    # A weak type is a Python number that has passed through jit, so it may be an int.
    is_weak = getattr(value, "weak_type", False)
    if isinstance(value, ARRAY) and (jnp.iscomplexobj(value) or not is_weak):
        floating(name, value)
    return scalar(name, value)


def hyperparameter(name: str, value: Leaf) -> float | None:
    """Checks a constant against its range. Returns it, or None if traced."""
    number = scalar(name, value)
    if kinds.is_half(value):
        raise TypeError(
            f"{name} has dtype {value.dtype}, too coarse for a hyper-parameter (0.999 "
            "is 1.0 in bfloat16). Pass a Python number or a float32. Put "
            "optax.inject_hyperparams inside in_float32, or give it "
            "hyperparam_dtype=jnp.float32."
        )
    if number is None:
        return None
    # inject_hyperparams makes every value complex when a parameter is.
    description, holds = _RANGES.get(name, _FINITE)
    if number.imag or not (math.isfinite(number.real) and holds(number.real)):
        raise ValueError(f"{name} must be {description}; got {number}.")
    return float(number.real)


def mask(value: object) -> None:
    if isinstance(value, (bool, *ARRAY)):
        raise ValueError(
            "mask must be None, a tree of bools or a function that returns one; got a "
            f"bare {type(value).__name__}. If you use optax.inject_hyperparams, which "
            "takes a function for a schedule, give it static_args=('mask',)."
        )


def params_given(name: str, params: object) -> None:
    if params is None:
        raise ValueError(f"{name} needs params: call update(updates, state, params).")


def seed(value: Leaf) -> ArrayLike:
    """Checks for an integer. Returns it in a form that `jit` takes at any size."""
    if isinstance(value, numbers.Integral):
        return np.uint32(int(value) % 2**32)
    if (
        not isinstance(value, ARRAY)
        or not jnp.issubdtype(value.dtype, jnp.integer)
        or value.shape
    ):
        raise TypeError(f"seed must be one integer; got {value!r}.")
    return cast(ArrayLike, value)


def transformation(
    tx: optax.GradientTransformation | optax.MultiSteps,
) -> optax.GradientTransformationExtraArgs:
    """Checks for `init` and `update`. Returns them in a form that takes keywords."""
    if not all(callable(getattr(tx, name, None)) for name in ("init", "update")):
        raise TypeError(
            f"tx must be a transformation, with init and update; got {tx!r}."
        )
    if isinstance(tx, optax.MultiSteps):
        update = cast(optax.TransformUpdateFn, tx.update)
        return optax.GradientTransformationExtraArgs(tx.init, update)
    return optax.with_extra_args_support(tx)  # type: ignore[attr-defined]


def wrapper_state(name: str, state: object, kind: type) -> None:
    if not isinstance(state, kind):
        raise TypeError(
            f"state must be {name}'s; got {type(state).__name__}. Restore a checkpoint "
            "with tx.init(params) as the target. To wrap a run under way, use "
            "tx.init(params)._replace(inner_state=state)."
        )


def untrained(name: str) -> NoReturn:
    raise TypeError(
        f"params{name} has a gradient but was an integer or None in init. Make it a "
        "float array, or pass None or float0 as its gradient."
    )
