"""AdaMax with Nesterov momentum, against the oracle and beside the other features."""

import functools

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optax_sign
from tests import oracle
from tests.helpers import (
    assert_identical,
    every_format,
    make,
    normal,
    stepper,
    updates_of,
    wide,
)
from tests.layers import assert_equals_plain, tied
from tests.programs import assert_no_temporary, tree

nesterov = functools.partial(make, "adamax", nesterov=True)
FIRST = 1 + 0.9 / 1.9  # The first step, and the largest, over the rate.


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_matches_the_oracle(dtype, x64):
    grads, hyper = normal(200, 16, dtype=dtype), dict(b1=0.8, b2=0.95, eps=1e-3)
    got, _ = updates_of(nesterov(rounding="nearest", **hyper), grads)
    eps = float(jax.numpy.finfo(dtype).eps)
    rtol = eps if eps > 1e-4 else 8 * eps
    assert_allclose(
        wide(got), oracle.nesterov(grads, 0.1, **hyper), rtol, min(eps, 1e-7)
    )


@pytest.mark.parametrize(("fmt", "limit"), [("16bit", 0.003), ("8bit", 0.12)])
def test_compact_formats_follow_it(fmt, limit):
    grads = normal(300, 64)
    got, want = updates_of(nesterov(fmt), grads)[0], oracle.nesterov(grads, 0.1)
    assert np.linalg.norm(got - want) <= limit * np.linalg.norm(want)


def test_direction_with_caution_on_complex_leaves():
    def want(g):
        return (1 + np.sign(g * oracle.momenta(g)) / 2) * oracle.nesterov(g, -1)

    re, im = normal(2, 20, 8)
    tx = optax_sign.scale_by_adamax(nesterov=True, caution=0.5)
    assert_allclose(
        updates_of(tx, re + 1j * im)[0], want(re) + 1j * want(im), 1e-5, 1e-6
    )


@every_format
def test_bound_and_zero_denominator(fmt):
    sizes = np.append(np.logspace(-36, 38, 150), [3.3e38, 0]).astype("f")
    got, _ = updates_of(nesterov(fmt, 1.0, eps=0), np.tile(sizes, (30, 1)))
    assert_array_equal(got[:, -1], 0)
    assert (got[:, :-1] < 0).all()
    assert -got.min() <= FIRST * {"full": 1 + 1e-6, "16bit": 1.1, "8bit": 1.4}[fmt]


@every_format
def test_leaves_the_state_alone_and_shows_a_nan(fmt):
    grads = normal(5, 8)
    assert_identical(
        *(
            updates_of(f(fmt), grads)[1]
            for f in (nesterov, functools.partial(make, "adamax"))
        )
    )
    grads[-1, :3] = np.nan, np.inf, -np.inf
    assert_array_equal(
        np.isfinite(updates_of(nesterov(fmt), grads)[0][-1]), np.arange(8) > 2
    )


def test_injection_keeps_its_keys():
    tx = optax.inject_hyperparams(optax_sign.adamax)(1.0, nesterov=True)
    update, state = tx.update(np.float32(1), tx.init(np.float32(1)))
    assert sorted(state.hyperparams) == ["b1", "b2", "eps", "learning_rate"]
    assert_allclose(update, -FIRST, 1e-6)


def test_clipped_rows():
    tx, table = optax_sign.guarded(nesterov(eps=1.0), 1.0), np.zeros(3, "f")
    updates, _ = tx.update(np.float32([3, 4]), tx.init(table), table, rows=[2, 2])
    assert_allclose(updates, [0, 0, -0.1 * FIRST / 2], 1e-6)


def test_layer_by_layer(lenient):
    assert_equals_plain(tied, tx=nesterov(learning_rate=0.01, eps=1e-3))


@every_format
def test_donated_step_has_no_temporary(fmt):
    tx, params = nesterov(fmt), [tree("float32")[0], tree("bfloat16")[2]]
    assert_no_temporary(
        stepper(tx), (0, 1), params, jax.eval_shape(tx.init, params), params
    )


def test_it_is_a_bool():
    with pytest.raises(TypeError, match="nesterov must be True or False"):
        nesterov(nesterov=0.9)
