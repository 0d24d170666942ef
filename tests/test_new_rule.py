"""Rules that are added by CONTRIBUTING.md's steps are right in a format, or refused."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from optax_sign._arrays import rules
from optax_sign._trees import lift
from tests import oracle
from tests.helpers import RTOL, compact, every_format, normal, train, updates_of, wide

GRADS = normal(30, 1) + np.ones(4096, "f")


def optimizer(rule, fmt, learning_rate=0.1, **hyper):
    return lift.optimizer(rule, hyper, fmt, 0, learning_rate, "stochastic")


def sgd(fmt, learning_rate=0.1):
    rule = rules.Rule(rules.Momentum, lambda scale, *_: lambda new, g: scale * new.m)
    return optimizer(rule, fmt, learning_rate, b1=0.9)


@dataclasses.dataclass(frozen=True)
class MomentumAndSquares(rules.MomentumAndPeak):
    def advance(self, old, g):
        b1_m, b2_v = old.decayed(self.b1, self.b2)
        return b1_m + (1 - self.b1) * g, b2_v + (1 - self.b2) * g**2


def adam(fmt):
    def update(scale, t, kept):
        c1, c2 = (rules.bias_correction(b, t) for b in (kept.b1, kept.b2))
        return lambda new, g: scale * new.m / c1 / (jnp.sqrt(new.v / c2) + kept.eps)

    rule = rules.Rule(MomentumAndSquares, update)
    return optimizer(rule, fmt, b1=0.9, b2=0.99, eps=1e-8)


@every_format
def test_sgd_follows_the_oracle_in_the_mean(fmt):
    got, _ = updates_of(sgd(fmt), GRADS)
    want = -0.1 * oracle.momenta(GRADS)
    assert_allclose(got.mean(1), want.mean(1), 1e-5 if fmt == "full" else 0.02)
    assert_allclose(got[0], want[0], 0.5 if fmt == "8bit" else RTOL[fmt])


@every_format
def test_sgd_moves_bfloat16_weights(fmt):
    ones = np.ones((100, 4096), "bfloat16")
    params, _ = train(sgd(fmt, 1e-3), ones[0], ones)
    moved = 1e-3 * oracle.momenta(np.ones(100)).sum()
    assert_allclose(1 - wide(params).mean(), moved, 0.03)


@every_format
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_sgd_hides_no_bad_gradient(fmt, bad):
    got, _ = updates_of(sgd(fmt), np.float32([[1, bad]]))
    assert_array_equal(np.isfinite(got), [[True, False]])


def test_adam_is_right_in_floats(lenient):
    got, want = (
        updates_of(tx, GRADS)[0] for tx in (adam("full"), optax.adam(0.1, b2=0.99))
    )
    assert_allclose(got, want, 1e-4)


@compact
def test_adam_is_refused_by_a_format_that_holds_a_peak(fmt):
    with pytest.raises(ValueError, match=r"keeps MomentumAndSquares; use .*'full'"):
        adam(fmt)


@every_format
def test_a_ratio_takes_any_eps(fmt):
    def update(scale, t, kept):
        return lambda new, g: scale * new.ratio(kept.eps + 1) / (1 - kept.b1**t)

    rule = rules.Rule(rules.MomentumAndPeak, update)
    got, _ = updates_of(optimizer(rule, fmt, b1=0.9, b2=0.999, eps=1e-8), GRADS)
    want = oracle.adamax(GRADS, 0.1, eps=1.0)
    assert_allclose(
        got.mean(1),
        want.mean(1),
        1e-5 if fmt == "full" else 0.1 if fmt == "8bit" else 5e-3,
    )
