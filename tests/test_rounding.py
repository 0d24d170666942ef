"""Stochastic rounding of half-precision weights."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optax_sign
from tests.helpers import (
    assert_identical,
    every_format,
    half,
    make,
    normal,
    stepper,
    train,
    wide,
)

ONES = np.ones(4096, jnp.bfloat16)
GRADS = np.tile(ONES, (500, 1))


def rounded(params, updates, steps=1, seed=0):
    """Where the same updates land at each of several steps."""
    tx = optax_sign.round_stochastically(seed)
    return np.asarray(
        jax.lax.scan(
            lambda s, _: stepper(tx)(params, s, updates)[::-1],
            tx.init(params),
            length=steps,
        )[1]
    )


def all_finite(dtype):
    values = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype))
    size = abs(values.astype(np.float32))
    # XLA on CPU flushes what is subnormal in float32.
    return values[np.isfinite(size) & (size > 1e-30)]


@every_format
def test_small_steps_add_up(fmt):
    params, _ = train(make("adamax", fmt, 1e-3), ONES, GRADS)
    assert_allclose(wide(params).mean(), 0.5, atol=0.02 if fmt == "8bit" else 0.003)
    assert 0.02 < wide(params).std() < 0.06  # That of independent roundings is 0.04.


def test_nearest_turns_it_off():
    assert_array_equal(
        train(make("adamax", "full", 1e-3, rounding="nearest"), ONES, GRADS)[0], 1
    )


@every_format
def test_nothing_happens_in_float32(fmt):
    on, off = make("adamax", fmt), make("adamax", fmt, rounding="nearest")
    for g, p in [(normal(9), normal(9)), (normal(9), None)]:
        assert_identical(on.update(g, on.init(g), p), off.update(g, off.init(g), p))


def test_after_adamw(lenient):
    tx = optax.chain(
        optax.adamw(1e-3, b2=0.5, weight_decay=0), optax_sign.round_stochastically()
    )
    params, _ = train(tx, ONES, GRADS.astype("f"), tx.init(ONES.astype("f")))
    assert_allclose(wide(params).mean(), 0.5, atol=0.003)


def test_after_a_rescaling(lenient):
    plateau = optax.contrib.reduce_on_plateau(factor=0.25, patience=1, min_scale=0.25)
    tx = optax.chain(
        make("adamax", "full", 4e-3), plateau, optax_sign.round_stochastically()
    )
    params, _ = train(tx, ONES, GRADS, value=1.0)
    assert_allclose(wide(params).mean(), 1 - 4e-3 - 499e-3, atol=0.005)


@pytest.mark.parametrize(
    ("dtype", "p", "u", "low", "high"),
    [
        ("bfloat16", 1, 2**-9, 1, 1 + 2**-7),
        ("bfloat16", -1, 2**-10, -1, -1 + 2**-8),
        ("float16", 1, 2**-12, 1, 1 + 2**-10),
        ("float16", 0, -(2**-26), -(2**-24), 0),
        ("float16", 3 * 2**-24, 2**-26, 3 * 2**-24, 4 * 2**-24),
        ("float16", 2**-14, -(2**-26), 2**-14 - 2**-24, 2**-14),
        ("float16", 65504, -8, 65472, 65504),
    ],
)
def test_is_unbiased(dtype, p, u, low, high):
    got = wide(
        rounded(np.full((32, 32), p, jnp.dtype(dtype)), np.full((32, 32), u, "f"), 1024)
    )
    assert set(got.flat) == {low, high}
    error = (got - (p + u)) / (high - low)
    assert abs(error.mean()) < 2e-3
    assert abs(error.mean(axis=0)).max() < 0.07  # Five sigma, for each element.
    assert abs(error.mean(axis=(1, 2))).mean() < 0.015  # And within one step.


@half
def test_a_large_half_precision_update_is_off_by_its_last_place_at_most(dtype):
    params, updates = normal(2, 512, dtype=dtype)
    mean = wide(rounded(params, updates, 2048)).mean(axis=0)
    size = np.maximum(abs(wide(updates)), abs(wide(params)) / 8)  # Allows for noise.
    assert (
        abs(mean - wide(params) - wide(updates)) <= float(jnp.finfo(dtype).eps) * size
    ).all()


@half
def test_zero_update_moves_nothing(dtype):
    params = np.append(
        all_finite(dtype), np.array([np.inf, -np.inf, 0], jnp.dtype(dtype))
    )
    assert_array_equal(
        wide(rounded(params, np.zeros_like(params), 4)), wide([params] * 4)
    )


@half
@pytest.mark.parametrize("wide_update", [False, True])
def test_sum_in_range_stays_finite(dtype, wide_update):
    params, top = all_finite(dtype), float(jnp.finfo(dtype).max)
    updates = (
        (top - wide(params)).clip(max=top).astype("f" if wide_update else params.dtype)
    )
    in_range = wide(params) + wide(updates) <= top
    assert in_range.mean() > 0.5
    assert np.isfinite(rounded(params, updates, 16)[:, in_range]).all()


@half
def test_derivative_passes_straight_through(dtype):
    tx, params = optax_sign.round_stochastically(), normal(64, dtype=dtype)

    def total(updates, params):
        return tx.update(updates, tx.init(params), params)[0].sum()

    by_update, by_param = jax.grad(total, (0, 1))(normal(64, seed=1) / 1000, params)
    assert_array_equal(by_update, 1)
    assert_array_equal(by_param, 0)


def test_runs_repeat_but_seeds_and_leaves_differ():
    updates = np.full(4096, 2**-8, "f")
    assert_identical(rounded(ONES, updates), rounded(ONES, updates))
    assert (rounded(ONES, updates, 8) != rounded(ONES, updates, 8, seed=1)).mean() > 0.3
    tx = make("adamax", "full", 1e-3)
    a, b = train(tx, [ONES, ONES], [GRADS, GRADS])[0]
    assert_independent(a, b)


def test_a_bfloat16_update_is_rounded_to_nearest():
    """The weight has bits below the update's last place, so truncation is biased."""
    p = np.full(4096, 2**-12, jnp.bfloat16)
    got = wide(rounded(p, np.ones_like(p), 64))
    assert set(got.flat) == {1, 1 + 2**-7}
    assert_allclose(got.mean(), 1 + 2**-12, atol=2e-5)


def test_a_shape_without_vectors_rounds_alike():
    params, updates = normal(2, 2048, 9, dtype="bfloat16")
    updates[0, :3] = np.array([0x7FFF, 0xFFFF, 0x7F80], np.uint16).view(updates.dtype)
    got = rounded(params, updates)
    assert_array_equal(
        wide(got).flat, wide(rounded(params.ravel(), updates.ravel()))[0]
    )
    assert_array_equal(wide(got[0, 0, :3]), [np.nan, np.nan, np.inf])


SETUPS = {
    "bare": lambda **kwargs: make("adamax", "full", 1e-3, **kwargs),
    "wrapped": lambda **kwargs: optax_sign.in_float32(
        make("adamax", "full", 1e-3), **kwargs
    ),
}
every_setup = pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)


def assert_independent(a, b):
    assert abs(np.corrcoef(wide(a), wide(b))[0, 1]) < 0.1


@every_setup
def test_restarts_leave_no_weight_behind(setup):
    grads = (1 + normal(50, 20, 4096) / 10).astype(jnp.bfloat16)
    tx, start = setup(), 1.5 * ONES.astype("f")
    ends = [
        jax.lax.scan(
            lambda p, g: (train(tx, p, g)[0], None),
            start.astype(dtype),
            grads.astype(dtype),
        )[0]
        for dtype in (jnp.bfloat16, "f")
    ]
    assert wide(ends[0]).max() < 1
    assert_allclose(wide(ends[0]).mean(), wide(ends[1]).mean(), atol=0.01)


STILL = {
    "bare": lambda seed: make("adamax", "full", 3e-4, seed=seed),
    "8bit": lambda seed: make("adamax", "8bit", 3e-4, seed=seed),
    "wrapped": lambda seed: optax_sign.in_float32(
        make("adamax", "full", 3e-4), seed=seed
    ),
}


def assert_travels(got, want):
    travel = wide(np.array(1.9, jnp.bfloat16)) - wide(got)
    assert travel.min() > 0
    assert_allclose(travel.mean(axis=-1), 1.8984375 - wide(want).mean(), 0.02)
    assert travel.std(axis=-1).max() < 0.1


@pytest.mark.parametrize("setup", STILL.values(), ids=STILL)
@pytest.mark.parametrize("is_fresh", [True, False], ids=["fresh", "saturated"])
def test_noise_moves_when_the_count_does_not(setup, is_fresh):
    def run(seed, dtype):
        tx, params = setup(seed), jnp.full(4096, 1.9, "bfloat16").astype(dtype)
        start = jax.tree.map(
            lambda x: x + (2**31 - 1) if x.dtype == "int32" and not is_fresh else x,
            tx.init(params),
        )

        def step(carry, g):
            params, state = stepper(tx)(*carry, g.astype(dtype))
            return (params, start if is_fresh else state), None

        return jax.lax.scan(step, (params, start), grads)[0][0]

    grads = (1 + normal(1000, 4096) / 10).astype(jnp.bfloat16)
    assert_travels(jax.vmap(run, (0, None))(jnp.arange(8), "bfloat16"), run(0, "f"))


@pytest.mark.parametrize("is_fresh", [True, False], ids=["fresh", "running"])
def test_replicas_that_average_inside_in_float32_stay_identical(is_fresh):
    def run(grads, dtype):
        mean = optax.stateless(lambda g, _: jax.lax.pmean(g, "i"))
        tx = optax_sign.in_float32(optax.chain(mean, make("adamax", "full", 3e-4)))
        params = jnp.full(4096, 1.9, "bfloat16").astype(dtype)

        def step(carry, g):
            params, state = stepper(tx)(*carry, g.astype(dtype))
            return (params, tx.init(params) if is_fresh else state), None

        return jax.lax.scan(step, (params, tx.init(params)), grads)[0][0]

    grads = (1 + normal(2, 1000, 4096) / 10).astype(jnp.bfloat16)
    got, want = (
        jax.vmap(run, (0, None), axis_name="i")(grads, dtype)
        for dtype in ("bfloat16", "float32")
    )
    assert_identical(got[0], got[1])
    assert_travels(got, want)


@every_setup
def test_noise_differs_with_the_gradient_or_the_seed(setup):
    def run(factor, seed):
        return train(setup(seed=seed), ONES, factor * GRADS[:200])[0]

    factors = np.array([1, 1, 2, 1 + 2**-7, 1], jnp.bfloat16)
    first, replica, *others = jax.vmap(run)(factors, jnp.array([0, 0, 0, 0, 1]))
    assert_identical(first, replica)
    for other in others:
        assert_independent(first, other)


@every_setup
def test_the_groups_of_a_partition_are_independent(setup):
    tx = optax.partition({0: setup(), 1: setup()}, [0, 1])
    assert_independent(*train(tx, [ONES, ONES], [GRADS, GRADS + GRADS])[0])


@pytest.mark.parametrize("rule", ["adamax", "addsign"])
def test_8bit_state_draws_on_the_gradient_and_the_seed(rule):
    def error(factor, seed):
        _, state = train(make(rule, "8bit", seed=seed), ONES, factor[None] * GRADS[:9])
        return optax_sign.get_moments(state).mu / factor.astype("f")

    # Powers of two change a gradient, but not what is rounded.
    powers = np.ceil(4 * abs(normal(4096))) * np.sign(normal(4096, seed=1))
    factors = np.array([ONES, 2.0**powers, ONES], jnp.bfloat16)
    # Only the last few steps' draws show in one run, so 32 runs are pooled.
    errors = jax.vmap(
        lambda seed: jax.vmap(error)(factors, seed + jnp.array([0, 0, 32]))
    )
    first, *others = errors(jnp.arange(32)).swapaxes(0, 1).reshape(3, -1)
    for other in others:
        assert_independent(first, other)


def test_other_leaves_pass_and_bad_ones_do_not():
    tx = optax_sign.round_stochastically()
    params = {"wide": normal(3), "frozen": ONES, "act": jax.nn.relu}
    updates = {"wide": normal(3), "frozen": None, "act": None}
    assert_identical(tx.update(updates, tx.init(params), params)[0], updates)
    with pytest.raises(ValueError, match="needs params"):
        tx.update(updates, tx.init(params))
    with pytest.raises(ValueError, match="frozen"):
        tx.update({**updates, "frozen": ONES[:1]}, tx.init(params), params)
