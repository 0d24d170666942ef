import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from optax_sign import Moments, get_moments, set_moments, sign_agreement
from tests import oracle
from tests.helpers import (
    FORMATS,
    RTOL,
    assert_identical,
    every_format,
    every_optimizer,
    every_paper,
    has_peak,
    make,
    normal,
    train,
    updates_of,
)

GRADS = normal(30, 256)


def distance(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@every_optimizer
def test_get_decodes_and_set_undoes_it(rule, fmt):
    tx = make(rule, fmt)
    assert not np.any(get_moments(tx.init(GRADS[0])).mu)
    _, state = updates_of(tx, GRADS)
    count, mu, nu = moments = get_moments(state)
    assert count == 30
    assert (
        distance(mu, oracle.momenta(GRADS)[-1])
        < {**RTOL, "16bit": 0.01, "8bit": 0.45}[fmt]
    )
    if has_peak(rule):
        # Half a code, or half a unit of float32 for each of the 30 decays.
        rtol = {"full": 30 * 2**-24, "16bit": 2**-9, "8bit": 2**-3}[fmt]
        assert_allclose(nu, oracle.peaks(GRADS)[-1], rtol)
    else:
        assert nu is None
    assert_identical(jax.jit(set_moments)(state, moments), state)


@every_paper
@pytest.mark.parametrize(
    ("old", "new"), [*zip(FORMATS, FORMATS[1:] + FORMATS[:1], strict=True)]
)
def test_a_run_changes_format(rule, old, new):
    _, state = updates_of(make(rule, old), GRADS[:20])
    tx = make(rule, new)
    got, _ = updates_of(
        tx, GRADS[20:], state=set_moments(tx.init(GRADS[0]), get_moments(state))
    )
    want = getattr(oracle, rule)(GRADS, 0.1)[20:]
    rtol = RTOL["8bit" if "8bit" in (old, new) else "16bit"]
    if has_peak(rule):
        assert distance(got, want) < rtol / 2
    else:
        assert np.isclose(got, want, 1e-5).mean() > 1 - rtol / 3


def test_a_run_of_optax_adamax_continues(lenient):
    want, _ = updates_of(optax.adamax(0.1), GRADS)
    _, (theirs, _) = updates_of(optax.adamax(0.1), GRADS[:20])
    tx = make("adamax")
    state = set_moments(tx.init(GRADS[0]), Moments(*theirs))
    assert_allclose(updates_of(tx, GRADS[20:], state=state)[0], want[20:], 1e-5, 1e-7)


@every_format
def test_partition_is_joined_and_split(fmt):
    parts = {
        "max": make("adamax", fmt),
        "sign": make("addsign", fmt),
        "sgd": optax.sgd(0.1),
    }
    tx = optax.partition(
        parts, {"a": "max", "b": {"x": "sign", "y": "max"}, "c": "sgd"}
    )
    params = {
        "a": {"w": jnp.ones(2)},
        "b": {"x": jnp.ones(3), "y": jnp.ones(4)},
        "c": jnp.ones(5),
    }
    _, state = train(tx, params, jax.tree.map(lambda x: x[None], params))
    moments = get_moments(state)
    assert jax.tree.map(len, moments.mu) == {
        "a": {"w": 2},
        "b": {"x": 3, "y": 4},
        "c": None,
    }
    assert jax.tree.map(len, moments.nu) == {
        "a": {"w": 2},
        "b": {"x": None, "y": 4},
        "c": None,
    }
    assert_identical(set_moments(state, moments), state)
    assert sign_agreement({**params, "a": {"w": -jnp.ones(2)}}, state) == pytest.approx(
        7 / 9
    )
    new = get_moments(set_moments(state, Moments(7, params, params)))
    assert new.count == 7
    assert_allclose(np.concatenate(jax.tree.leaves(new.mu)), 1, RTOL[fmt])


def test_count_is_that_of_the_busiest_part():
    parts = {
        "a": make("adamax"),
        "b": optax.conditionally_mask(make("adamax"), lambda t: t == 0),
    }
    params = {"a": jnp.ones(2), "b": jnp.ones(2)}
    tx = optax.partition(parts, {"a": "a", "b": "b"})
    _, state = train(tx, params, {k: jnp.ones((3, 2)) for k in params})
    assert get_moments(state).count == 3


@every_optimizer
def test_sign_agreement(rule, fmt):
    params = {"w": jnp.zeros(5), "frozen": jnp.zeros(2), "n": jnp.zeros(1, int)}
    tx, rest = make(rule, fmt), {"frozen": None, "n": None}
    _, state = tx.update({"w": jnp.array([1.0, 1, -1, 1, 0]), **rest}, tx.init(params))
    agreement = jax.jit(sign_agreement)
    assert agreement({"w": jnp.array([1e-30, -1, -1, 0, 1]), **rest}, state) == 0.5
    assert agreement({"w": jnp.zeros(5), **rest}, state) == 0


def test_complex_moments():
    tx, g = make("adamax"), jnp.array([3 + 4j])
    _, state = tx.update(g, tx.init(g))
    assert_array_equal(get_moments(state).nu, g)
    assert_identical(set_moments(tx.init(g), get_moments(state)), state)
    assert sign_agreement(g.conj(), state) == 0.5


@pytest.mark.parametrize(
    ("moments", "error", "match"),
    [
        (Moments(1, {"w": np.ones(3)}), ValueError, r"nu\['w'\] is missing"),
        (
            Moments(1, {"w": np.ones(4)}, {"w": np.ones(3)}),
            ValueError,
            r"mu\['w'\] has shape",
        ),
        (
            Moments(1, {"w": np.ones(3, int)}, {"w": np.ones(3)}),
            TypeError,
            r"mu\['w'\] has dtype",
        ),
        ((1, {"w": np.full(3, np.nan)}, {"w": np.ones(3)}), ValueError, "finite"),
        ((1, {"w": np.ones(3)}, {"w": -np.ones(3)}), ValueError, "negative"),
        (Moments(-1, {"w": np.ones(3)}, {"w": np.ones(3)}), ValueError, "count"),
    ],
)
def test_bad_moments(moments, error, match):
    with pytest.raises(error, match=match):
        set_moments(make("adamax").init({"w": jnp.ones(3)}), moments)


def test_state_must_hold_one_optimizer_per_parameter():
    with pytest.raises(ValueError, match="no optax_sign optimizer"):
        get_moments(optax.adam(0.1).init(jnp.ones(3)))
    with pytest.raises(ValueError, match="two optax_sign optimizers"):
        get_moments(optax.chain(make("adamax"), make("addsign")).init(jnp.ones(3)))


def test_a_batch_of_states_needs_vmap():
    def run(b2):
        return train(make("adamax", "16bit", b2=b2), jnp.ones(2), jnp.ones((1, 2)))[1]

    states = jax.vmap(run)(jnp.array([0.6, 0.999]))
    assert_allclose(jax.vmap(get_moments)(states).nu, 1, RTOL["16bit"])
    with pytest.raises(ValueError, match="vmap"):
        get_moments(states)
