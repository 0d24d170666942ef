import itertools
import pickle

import chex
import jax
import numpy as np
import optax
import pytest
from flax import serialization

import optax_sign
from optax_sign._arrays import rounding
from tests.helpers import (
    FORMATS,
    assert_identical,
    make,
    normal,
    restore,
    save,
    train,
)
from tests.record_states import OPTIMIZERS, STATES, WRAPPERS

PARAMS = {"w": np.ones((2, 3), "f")}


def test_another_format_or_rule_does_not_load(tmp_path):
    states = {
        rule + fmt: make(rule, fmt).init(PARAMS)
        for rule in ("adamax", "addsign")
        for fmt in FORMATS
    }
    for name, state in states.items():
        save(tmp_path / name, state)
    for name, other in itertools.permutations(states, 2):
        with pytest.raises(ValueError, match="match"):
            serialization.from_bytes(
                states[other], serialization.to_bytes(states[name])
            )
        with pytest.raises(ValueError, match="match"):
            restore(tmp_path / name, states[other])


def noise_of_0_1(dither, g, first):
    position = first + np.arange(g.size, dtype=np.uint32).reshape(g.shape)
    return dither.start + dither.slope * position


def noise_of_0_2(dither, g, first):
    position = first + np.arange(g.size, dtype=np.uint32).reshape(g.shape)
    return dither.slope * (dither.start + position + rounding.top_bits(g))


# The noise of the release that recorded each file.
NOISES = dict.fromkeys(OPTIMIZERS, noise_of_0_1) | {"in_float32": noise_of_0_2}


@pytest.mark.parametrize("name", OPTIMIZERS | WRAPPERS)
def test_released_state_opens_and_continues(name, monkeypatch):
    saved = serialization.msgpack_restore((STATES / f"{name}.msgpack").read_bytes())
    tx, params = (OPTIMIZERS | WRAPPERS)[name], saved["params"]
    state = serialization.from_state_dict(tx.init(params), saved["state"])
    chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(params))
    moments = optax_sign.get_moments(state)._asdict()
    chex.assert_trees_all_close(moments, saved["moments"], rtol=1e-6)
    if name in NOISES:
        monkeypatch.setattr(rounding.Dither, "noise", NOISES[name])
    with jax.disable_jit():  # So that no cache has, or keeps, the wrong noise.
        updates, _ = tx.update(saved["grads"], state, params)
    np.testing.assert_allclose(updates["w"], saved["updates"]["w"], 2e-6)
    assert_identical(updates["b"], saved["updates"]["b"])


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_pickled_state_opens_and_continues(release):
    """Each is the state after one step with gradients of 1."""
    saved = pickle.loads((STATES / f"{release}.pickle").read_bytes())
    assert set(saved) >= {*OPTIMIZERS, "round_stochastically"}
    rounding = {"round_stochastically": optax_sign.round_stochastically()}
    for name, state in saved.items():
        tx = (OPTIMIZERS | WRAPPERS | rounding)[name]
        _, want = tx.update(PARAMS, tx.init(PARAMS), PARAMS)
        chex.assert_trees_all_equal_shapes_and_dtypes(state, want)
        got, want = (tx.update(PARAMS, s, PARAMS)[0]["w"] for s in (state, want))
        np.testing.assert_allclose(got, want, 0.3 if name == "adamax_8bit" else 1e-6)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("adamax", "b1 b2 eps learning_rate"),
        ("adamaxw", "b1 b2 eps learning_rate weight_decay"),
        ("addsign", "alpha b1 learning_rate sign_decay"),
        ("powersign", "b1 base learning_rate sign_decay"),
        ("scale_by_adamax", "b1 b2 eps"),
        ("scale_by_addsign", "alpha b1 sign_decay"),
        ("scale_by_powersign", "b1 base sign_decay"),
    ],
)
def test_injected_state_keeps_its_released_keys(name, keys):
    tx = optax.inject_hyperparams(getattr(optax_sign, name))(0.1)
    assert sorted(tx.init(PARAMS).hyperparams) == keys.split()


def test_orbax_without_a_target_is_told_so(tmp_path):
    tx = make("adamax")
    save(tmp_path / "state", tx.init(PARAMS))
    with pytest.raises(TypeError, match="without a target"):
        tx.update(PARAMS, restore(tmp_path / "state", None))


def test_the_whole_recipe_resumes_from_orbax_within_a_sum(tmp_path):
    tx = optax_sign.accumulated(WRAPPERS["guarded"], 2)
    grads = {"w": normal(3, 2, 3)}
    saved = train(tx, PARAMS, grads)
    save(tmp_path / "run", saved)
    params, state = restore(tmp_path / "run", (saved[0], tx.init(PARAMS)))
    assert_identical(
        train(tx, params, grads, state), train(tx, saved[0], grads, saved[1])
    )
