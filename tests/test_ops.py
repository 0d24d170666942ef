"""The operators' dtypes, shapes and errors. test_parity.py has their values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests import oracle
from tests.helpers import every_paper, wide
from tests.operators import SCALARS, arguments, call


@every_paper
@pytest.mark.parametrize(
    ("shape", "dtypes"),
    [
        ((), ("float32",) * 4),
        ((0, 2), ("float16",) * 4),
        ((2, 1, 3), ("float32", "float16", "bfloat16", "float32")),
        ((3,), ("bfloat16", "float32", "float32", "float16")),
        ((3,), ("float64", "float32", "float64", "float64")),
    ],
)
def test_outputs_follow_their_inputs(rule, shape, dtypes):
    args = arguments(rule, shape, dtypes)
    out = call(rule, args)
    assert [(x.shape, x.dtype.name) for x in out] == [
        (shape, d) for d in dtypes[: len(out)]
    ]
    want = getattr(oracle, rule)([args["grad"]], 0.1)[0]
    eps = float(jnp.finfo(dtypes[0]).eps)
    assert_allclose(wide(out[0]), want, eps if eps > 1e-4 else 4 * eps)


@every_paper
def test_step_uses_moments_that_float16_cannot_hold(rule):
    args = arguments(rule, dtypes=("float32", "float16", "float16", "float32"))
    args["grad"] *= 1e-7
    assert_allclose(
        call(rule, args)[0], getattr(oracle, rule)([args["grad"]], 0.1)[0], 1e-6
    )


@every_paper
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_scalars_may_be_arrays_or_traced(rule, dtype, unpolished):
    args = arguments(rule, dtypes=(dtype,) * 4)
    want = call(rule, args)
    arrays = {k: np.full((1, 1), v, np.float32) for k, v in SCALARS[rule].items()}
    mapped = jax.vmap(lambda lr: call(rule, args | {"lr": lr}))(jnp.full(2, 0.1))
    for got in (
        call(rule, args | arrays),
        jax.jit(call, static_argnums=0)(rule, args),
        [x[1] for x in mapped],
    ):
        assert_allclose(got, want, 4 * jnp.finfo(dtype).eps)
    slope = jax.grad(lambda lr: call(rule, args | {"lr": lr})[0][0].astype(float))(0.1)
    assert_allclose(slope, wide(want[0][0]) / 0.1, 1e-3)


@every_paper
def test_nan_in_m_reaches_var(rule):
    args = arguments(rule) | {"m": np.full(3, np.nan, "f")}
    assert np.isnan(call(rule, args)[0]).all()


@every_paper
@pytest.mark.parametrize(
    ("name", "value", "error", "came"),
    [
        ("var", np.ones(3, "int32"), TypeError, "int32.*float16"),
        ("m", np.ones(3, "complex64"), TypeError, "complex64.*float16"),
        ("grad", np.ones(3, bool), TypeError, "bool"),
        ("grad", [1.0, 2.0, 3.0], TypeError, "array.*list"),
        ("grad", 1.0, TypeError, "array.*float"),
        ("lr", "0.1", TypeError, "number.*str"),
        ("lr", [0.1], TypeError, "number.*list"),
        ("lr", 1j, TypeError, "number.*complex"),
        ("lr", np.complex64(1 + 2j), TypeError, "complex64"),
        ("lr", np.array([1j]), TypeError, "complex128"),
        ("lr", np.True_, TypeError, "bool"),
        ("lr", np.ones(1, "int32"), TypeError, "int32"),
        ("lr", np.ones(2), ValueError, r"one element.*\(2,\)"),
        ("grad", np.ones((3, 1), "f"), ValueError, r"\(3, 1\).*\(3,\)"),
        ("m", np.ones((), "f"), ValueError, r"\(\).*\(3,\)"),
    ],
)
def test_errors(rule, name, value, error, came):
    with pytest.raises(error, match=f"^{name} .*{came}"):
        call(rule, arguments(rule) | {name: value})


@pytest.mark.parametrize("one", [1, 1.0, 1 - 1e-9, np.ones(1, "f")])
def test_beta1_power_of_one(one):
    with pytest.raises(ValueError, match="beta1_power"):
        call("adamax", arguments("adamax") | {"beta1_power": one})
