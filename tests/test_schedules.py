import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from optax_sign import schedules

noisy = schedules.noisy_linear_cosine_decay_schedule


@pytest.mark.parametrize("total", [41, 90, 1000])
@pytest.mark.parametrize(
    ("n", "zero_after"), [(0.5, None), (3, None), (3, 2), (2.5, 0.5)]
)
def test_sign_decays(total, n, zero_after):
    steps = np.arange(total + 3)
    x = [Fraction(min(t, total), total) for t in steps.tolist()]
    turns = [Fraction(n) * x for x in x]
    alive = [zero_after is None or y < zero_after for y in turns]
    for schedule, want in [
        (schedules.linear_sign_decay(total), [float(1 - x) for x in x]),
        (
            schedules.cosine_sign_decay(total, n, zero_after),
            np.multiply(alive, [(1 + math.cos(2 * math.pi * y)) / 2 for y in turns]),
        ),
        (
            schedules.restart_sign_decay(total, n, zero_after),
            np.multiply(alive, [(1 + math.cos(math.pi * (y % 1))) / 2 for y in turns]),
        ),
    ]:
        assert_allclose(jax.jit(schedule)(steps), want, atol=1e-6)
        assert_allclose(schedule(7), want[7], atol=1e-6)


@pytest.mark.parametrize("total", [100, 140, 999_999, 3_000_001])
@pytest.mark.parametrize("n", ["1", "1.4", "7", "19"])
def test_restarts_and_ends_fall_on_the_very_step(total, n):
    period, restart = total / Fraction(n), schedules.restart_sign_decay(total, float(n))
    starts = np.array([math.ceil(k * period) for k in range(1, int(float(n)) + 1)])
    assert (restart(starts) > 0.9).all()
    assert (restart(starts - 1) < 0.1).all()
    for zero_after in ("0.3", "0.7"):
        end = math.ceil(Fraction(zero_after) * period)
        for decay in schedules.cosine_sign_decay, schedules.restart_sign_decay:
            schedule = decay(total, float(n), float(zero_after))
            assert schedule(end) == 0 < schedule(end - 1)


@pytest.mark.parametrize("total", [999_999, 2**24 + 3, 2**31 - 1])
def test_a_long_restart_decay_ends_at_one(total):
    assert schedules.restart_sign_decay(total, 19)(total) == 1
    assert jax.jit(lambda n: schedules.restart_sign_decay(total, n)(total))(19) == 1


def test_linear_decay_ends_at_zero():
    assert jax.jit(schedules.linear_sign_decay(41))(41) == 0
    assert schedules.linear_sign_decay(2**32)(2**30) == 0.75


def test_noise_depends_on_seed_and_step_alone():
    steps = np.arange(50)
    rates = noisy(1.0, 1000)(steps)
    assert_allclose([noisy(1.0, 1000)(t) for t in range(50)], rates, atol=1e-6)
    assert (noisy(1.0, 1000, seed=1)(steps) != rates).all()
    assert min(noisy(1.0, 1000, seed=s)(steps).min() for s in range(9)) < 0


def test_no_variance_is_linear_cosine_decay():
    plain = schedules.linear_cosine_decay_schedule(2.0, 20, 1.5, 0.1, 0.2)
    assert_allclose(
        noisy(2.0, 20, 0.0, 0.55, 1.5, 0.1, 0.2)(np.arange(25)),
        plain(np.arange(25)),
        1e-6,
    )


def test_settings_may_be_traced():
    got = jax.vmap(lambda total: schedules.linear_sign_decay(total)(2))(
        jnp.array([2, 4])
    )
    assert_array_equal(got, [0, 0.5])


@pytest.mark.parametrize("steps", [0, -1, np.nan])
@pytest.mark.parametrize(
    "schedule",
    [
        schedules.linear_sign_decay,
        schedules.cosine_sign_decay,
        schedules.restart_sign_decay,
        lambda steps: schedules.linear_cosine_decay_schedule(1.0, steps),
        lambda steps: noisy(1.0, steps),
    ],
)
def test_bad_decay_steps(schedule, steps):
    with pytest.raises(ValueError, match="decay_steps"):
        schedule(steps)


def test_bad_noise_settings():
    with pytest.raises(ValueError, match="initial_variance"):
        noisy(1.0, 10, -1.0)
    with pytest.raises(TypeError, match="seed"):
        noisy(1.0, 10, seed=0.5)
