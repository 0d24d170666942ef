"""The compact formats' size, accuracy and range."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optax_sign
from benchmarks import accuracy
from tests import oracle
from tests.helpers import (
    compact,
    every_optimizer,
    every_rule,
    has_peak,
    make,
    normal,
    train,
    updates_of,
)


@every_optimizer
def test_bytes_per_parameter(rule, fmt):
    state = make(rule, fmt).init(jnp.ones(100, "bfloat16"))
    size = {"full": 4, "16bit": 2, "8bit": 1}[fmt] * (1 + has_peak(rule))
    assert sum(x.nbytes for x in state if x.ndim) == 100 * size


@pytest.mark.parametrize("kind", accuracy.KINDS)
@pytest.mark.parametrize(
    ("fmt", "b1", "update_error", "sign_error"),
    [
        ("16bit", 0.9, 0.003, 0.002),
        ("16bit", 0.99, 0.03, 0.02),
        ("8bit", 0.9, 0.12, 0.07),
        ("8bit", 0.95, 0.15, 0.10),
    ],
)
def test_error_against_float64(kind, fmt, b1, update_error, sign_error):
    grads = accuracy.gradients(kind)
    error, size_error = accuracy.adamax_error(grads, fmt, b1)
    assert error <= update_error
    assert abs(size_error) <= 0.03
    assert accuracy.sign_error(grads, fmt, b1) <= sign_error


@pytest.mark.parametrize(
    ("fmt", "b1"), [("16bit", 0.9), ("16bit", 0.99), ("8bit", 0.9), ("8bit", 0.95)]
)
def test_idle_parameters_come_to_rest(fmt, b1):
    grads = np.zeros((2500, 256), np.float32)
    grads[:20] = normal(20, 256) * np.logspace(-9, 5, 256)
    got, _ = updates_of(make("adamax", fmt, b1=b1), grads)
    assert_array_equal(got[-100:], 0)


@compact
def test_peak_decays_without_drift(fmt):
    grads = np.zeros((3000, 64), np.float32)
    grads[0] = np.linspace(1, 2, 64)
    errors = []
    for steps in (1, 3000):
        _, state = updates_of(make("adamax", fmt), grads[:steps])
        errors.append(
            optax_sign.get_moments(state).nu / oracle.peaks(grads[:steps])[-1]
        )
    assert_allclose(*errors, rtol=1e-4)


@compact
@pytest.mark.parametrize("b2", [0.0, 0.9, 0.999, 1.0])
def test_moments_without_a_gradient_are_kept(fmt, b2):
    eps = lambda t: jnp.where(t < 50, 1e-8, 0.1)  # noqa: E731
    tx, g = make("adamax", fmt, b2=b2, eps=eps), normal(64)
    _, start = tx.update(g, tx.init(g))

    def idle(state, _):
        state = tx.update(None, state)[1]
        return state, optax_sign.get_moments(state)

    _, m, v = optax_sign.get_moments(start)
    _, mu, nu = jax.lax.scan(idle, start, length=2100)[1]
    # The scale falls by up to a fifth before the words make up for it.
    for drift in nu / v[None], mu / m[None]:
        assert drift.min() > 0.7 and drift.max() < 1.43


@compact
def test_a_seldom_falling_gradient_steps_as_in_full(fmt):
    """Each row gets a gradient at one step in seven, and its peak decays only then."""
    ids = np.random.default_rng(0).integers(448, size=(20_000, 64))
    xs = ids, np.logspace(0, -2, len(ids), dtype="f")

    def last_steps(fmt):
        tx = make("adamax", fmt, 1.0)

        def step(state, x):
            updates, state = tx.update(jnp.full(64, x[1]), state, rows=x[0])
            return state, updates[x[0]]

        steps = jax.lax.scan(step, tx.init(jnp.zeros(448)), xs)[1]
        return np.exp(np.log(-steps[-500:]).mean())

    assert_allclose(last_steps(fmt), last_steps("full"), 0.15)


def test_8bit_momentum_saturates():
    g = np.float32([1e8, -1e8, 1e38, -1e38])
    _, state = updates_of(make("addsign", "8bit"), g[None])
    assert_array_equal(optax_sign.get_moments(state).mu, np.sign(g) * 1.5 * 2**22)


@compact
@pytest.mark.parametrize("eps", [0.0, 1e-8])
def test_step_keeps_bound_and_sign_at_any_magnitude(fmt, eps):
    g = np.logspace(-36, 38, 300).astype(np.float32) * (-1) ** np.arange(300, dtype="f")
    got, _ = updates_of(make("adamax", fmt, 1.0, eps=eps), np.tile(g, (50, 1)))
    along = -got * np.sign(g)
    assert along.min() >= 0
    assert along.max() <= 1.6
    assert (along[:, abs(g) > eps] > 0).all()


@compact
@pytest.mark.parametrize("sign", [1, -1])
def test_ratio_saturates_when_b1_exceeds_b2(fmt, sign):
    grads = np.zeros((60, 1), np.float32)
    grads[0] = sign
    got, _ = updates_of(make("adamax", fmt, 1.0, b2=0.5), grads)
    ratios = -sign * got[:, 0] * (1 - 0.9 ** np.arange(1, 61))
    assert_allclose(ratios.max(), {"16bit": 256, "8bit": 1.75}[fmt], 1e-3)
    assert ratios.min() > 0


@pytest.mark.parametrize(("fmt", "limit"), [("16bit", 0.003), ("8bit", 0.12)])
@pytest.mark.parametrize("injected", [False, True])
def test_scheduled_betas_and_eps(fmt, limit, injected):
    schedules = dict(
        b1=optax.linear_schedule(0.5, 0.9, 200),
        b2=optax.linear_schedule(0.9, 0.999, 200),
        eps=lambda t: jnp.where(t % 2, 1.0, 1e-8),
    )
    factory = (
        optax.inject_hyperparams(optax_sign.adamax) if injected else optax_sign.adamax
    )
    got, want = (
        updates_of(factory(1.0, state_format=f, **schedules), normal(300, 64))[0]
        for f in (fmt, "full")
    )
    assert np.linalg.norm(got - want) <= limit * np.linalg.norm(want)


@every_rule
@compact
def test_learning_rate_has_a_derivative_at_fixed_gradients(rule, fmt):
    def moved(lr):
        return train(make(rule, fmt, lr), jnp.zeros(3), normal(4, 3))[0].sum()

    assert_allclose(jax.grad(moved)(0.5), moved(1.0), 1e-5)
