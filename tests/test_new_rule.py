"""Momentum SGD, added by CONTRIBUTING.md's steps alone, is right in every format."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from optax_sign._rules import Formula, momentum
from optax_sign._storage import MOMENTUM
from optax_sign._transform import lift
from tests import oracle
from tests.helpers import RTOL, every_format, normal, train, updates_of, wide


def rule(scale, t, b1):
    return Formula(momentum(b1), lambda new, g: scale * new.m)


def sgd(learning_rate, b1=0.9, *, state_format="full", rounding="stochastic", seed=0):
    hyper = dict(learning_rate=learning_rate, b1=b1)
    return lift(rule, MOMENTUM, hyper, state_format, seed, rounding)


@every_format
def test_follows_the_oracle_in_the_mean(fmt):
    grads = normal(30, 1) + np.ones(4096, "f")
    got, _ = updates_of(sgd(0.1, state_format=fmt), grads)
    want = -0.1 * oracle.momenta(grads)
    assert_allclose(got.mean(1), want.mean(1), 1e-5 if fmt == "full" else 0.02)
    assert_allclose(got[0], want[0], 0.5 if fmt == "8bit" else RTOL[fmt])


@every_format
def test_moves_bfloat16_weights(fmt):
    ones = np.ones((100, 4096), "bfloat16")
    params, _ = train(sgd(1e-3, state_format=fmt), ones[0], ones)
    moved = 1e-3 * oracle.momenta(np.ones(100)).sum()
    assert_allclose(1 - wide(params).mean(), moved, 0.03)


@every_format
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_hides_no_bad_gradient(fmt, bad):
    got, _ = updates_of(sgd(0.1, state_format=fmt), np.float32([[1, bad]]))
    assert_array_equal(np.isfinite(got), [[True, False]])
