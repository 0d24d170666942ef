"""`guarded` clips as optax does, and a bad gradient leaves no trace."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optax_sign
from optax_sign import adamax, guarded
from tests.helpers import (
    assert_identical,
    cases,
    every_format,
    every_state,
    make,
    normal,
    stepper,
    train,
    wide,
)
from tests.programs import assert_no_temporary, is_reshaped, lowered, tree
from tests.wrappers import in_groups, plain, wrapped

pytestmark = pytest.mark.usefixtures("lenient")
SGD = optax.sgd(1.0)
PARAMS = {"w": normal(4, 8), "b": normal(8, seed=1)}
SIZES = np.float32([10, 0.01, 1, 100])
GRADS = {k: (normal(*p.shape[::-1], 4, seed=2) * SIZES).T for k, p in PARAMS.items()}


QUICK = ["partition", "between", "jitted", "plain", "strict"]
OTHERS = [
    "bare",
    "adamw",
    "frozen",
    "decay",
    "noise",
    "inject",
    "MultiSteps",
    "guarded",
]


def inner_for(name):
    """With "8bit" state, unless the wrapper's own arithmetic is what is at stake."""
    if name == "adamw":
        return optax.adamw(0.1)
    if name == "inject":
        return wrapped(name, adamax, 0.1)
    if name == "frozen":
        return wrapped(name, functools.partial(adamax, state_format="16bit"), 0.1)
    is_full = name in ("between", "noise", "MultiSteps", "guarded")
    options = {} if is_full else dict(state_format="8bit", weight_decay=0.1)
    return wrapped(name, functools.partial(optax_sign.addsign, **options), 0.1)


def bits(tree):
    def data(x):
        is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return jax.random.key_data(x) if is_key else x

    return jax.tree.map(data, tree)


def assert_skips(step, params, state, grads):
    for n, bad in enumerate([np.nan, np.inf, -np.inf], 1):
        spoiled = grads | {"b": jnp.asarray(grads["b"]).at[-1].set(bad)}
        new, after = step(params, state, spoiled)
        assert_identical(*bits([(new, after.inner_state), (params, state.inner_state)]))
        assert (after.skipped, after.applied) == (n, state.applied)
        assert_array_equal(after.norm, abs(bad))
        state = after


@pytest.mark.parametrize("name", cases(QUICK, OTHERS))
def test_clips_as_optax_does_and_skips(name):
    inner, clip = inner_for(name), optax.clip_by_global_norm(2.0)
    tx, peer = guarded(inner, 2.0), optax.chain(clip, inner)
    step, peer_step = jax.jit(stepper(tx)), jax.jit(stepper(peer))
    got, want = (PARAMS, tx.init(PARAMS)), (PARAMS, peer.init(PARAMS))
    for t in range(len(SIZES)):
        grads = {k: g[t] for k, g in GRADS.items()}
        got, want = step(*got, grads), peer_step(*want, grads)
        assert_allclose(got[1].norm, np.linalg.norm(np.append(*grads.values())), 1e-6)
        if t == 0:  # After that, 8 bits of noise could flip a sign.
            chex.assert_trees_all_close(got[0], want[0], rtol=1e-5, atol=1e-6)
    if not optax.tree.get(got[1], "mu_8bit"):
        chex.assert_trees_all_close(got[0], want[0], rtol=1e-5, atol=1e-6)
    assert_skips(step, *got, grads)


@every_state
def test_every_state_skips_in_half_precision(rule, fmt):
    tx = guarded(make(rule, fmt, weight_decay=0.1))
    params = {"w": normal(4, 8, dtype="bfloat16"), "b": normal(8, dtype="float16")}
    step = jax.jit(stepper(tx))
    assert_skips(step, *step(params, tx.init(params), params), params)


def test_skips_outside_jit_and_beside_leaves_without_a_gradient():
    tx = guarded(make("adamax", "8bit", b2=0.3), 1.0)
    params = PARAMS | {"n": np.arange(3), "frozen": normal(2), "none": None}
    grads = params | {"n": np.zeros(3, jax.dtypes.float0), "frozen": None}
    start = stepper(tx)(params, tx.init(params), grads | {"frozen": normal(2)})
    assert_skips(stepper(tx), *start, grads)


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        ("float32", [0, 1e-36, 1e-30, 1e-18, 1e-13, 1, 1e17, 1e30]),
        ("bfloat16", [1e-30, 1, 1e30]),
        ("float16", [1e-4, 1e4]),
        ("complex64", [1e-30, 1e30]),
        ("float64", [1e-300, 1 + 1e-12, 1e300]),
    ],
)
def test_norm_at_any_magnitude(dtype, sizes, request):
    if dtype == "float64":
        request.getfixturevalue("x64")

    @jax.jit
    def update(g, max_norm):
        tx, params = (
            guarded(SGD, max_norm),
            optax.tree.cast(g, np.promote_types(g[0].dtype, "f")),
        )
        return tx.update(g, tx.init(params), params)

    unit, rtol = (
        1 + 1j if "complex" in dtype else 1,
        1e-14 if dtype == "float64" else 2e-6,
    )
    for size in sizes:
        grads = [
            np.full(shape, size * unit, jnp.dtype(dtype))
            for shape in [(), (70, 64), (4099,)]
        ]
        element = grads[0].astype("complex128")
        norm = abs(element) * np.sqrt(1 + 70 * 64 + 4099)
        updates, state = update(grads, norm / 3 or 1.0)
        assert state.skipped == 0
        assert_allclose(state.norm, norm, rtol)
        assert_allclose(updates[2], -element / 3, rtol)


def test_a_finite_gradient_whose_norm_overflows_is_clipped():
    tx, g = guarded(SGD, 1e-3), np.full(100, 3e38, "f")
    updates, state = tx.update(g, tx.init(g))
    assert_allclose(updates, -1e-4, 1e-6)
    assert (state.norm, state.skipped) == (np.inf, 0)


def test_a_long_leaf_is_summed_accurately():
    tx, g = guarded(SGD), np.full(2**22 + 1, 1.1, "f")
    norm = jax.jit(lambda g: tx.update(g, tx.init(g))[1].norm)(g)
    assert_allclose(norm, 1.1 * np.sqrt(g.size), 2e-6)


@pytest.mark.parametrize("inner", [make("addsign"), plain(make("addsign"))])
def test_a_half_precision_gradient_is_not_rounded_again(inner):
    tx, g = guarded(inner, 1.0), normal(64, dtype="bfloat16")
    mu = optax_sign.get_moments(tx.update(g, tx.init(g), g)[1]).mu
    assert_allclose(mu, 0.1 * wide(g) / np.linalg.norm(wide(g)), 1e-6)


@pytest.mark.parametrize(
    "inner",
    [adamax(1e-3), optax.adam(1e-3), optax.chain(adamax(2e-3), optax.scale(0.5))],
)
def test_half_precision_weights_feel_small_steps(inner):
    ones = np.ones(4096, jnp.bfloat16)
    params, _ = train(guarded(inner, 1.0), ones, np.tile(ones, (500, 1)))
    assert_allclose(wide(params).mean(), 0.5, atol=0.003)
    assert wide(params).std() < 0.06


def test_max_norm_follows_a_schedule_of_the_applied_steps():
    tx = guarded(SGD, lambda t: 1.0 + t)
    params, state = train(tx, jnp.zeros(()), np.float32([9, np.nan, 9, 9]))
    assert (params, state.skipped, state.applied) == (-6, 1, 3)


def test_extra_arguments_reach_tx_as_they_are():
    def update(grads, state, params, **extra_args):
        assert extra_args == {"value": 2}
        return grads, state

    tx = guarded(optax.GradientTransformationExtraArgs(SGD.init, update))
    assert tx.update(3.0, tx.init(0.0), value=2)[0] == 3


def test_a_run_under_way_can_be_wrapped_and_its_moments_set():
    inner = make("adamax", "16bit")
    params, old = train(inner, PARAMS, GRADS)
    tx = guarded(inner, 1e9)
    state = tx.init(params)._replace(inner_state=old)
    updates, state = tx.update(params, state, params)
    assert_identical((updates, state.inner_state), inner.update(params, old, params))
    moments = optax_sign.get_moments(state)
    assert optax.tree.get(state, "count") == moments.count == 5
    assert optax_sign.set_moments(state, moments._replace(count=2)).inner_state[0] == 2
    assert guarded(inner).update(params, state, params)[1].applied == 2


def test_around_lookahead():
    tx, params = (
        guarded(optax.lookahead(SGD, 1, 1.0), 1.0),
        optax.LookaheadParams(*[{"w": 0.0}] * 2),
    )
    assert tx.update({"w": 3.0}, tx.init(params), params)[0].slow == {"w": -1}


def test_has_a_derivative():
    def moved(tx, g):
        return tx.update(g, tx.init(g))[0][0]

    peer = optax.chain(optax.clip_by_global_norm(1.0), SGD)
    got, want = (
        jax.jit(jax.grad(lambda g, tx=tx: moved(tx, g)))
        for tx in (guarded(SGD, 1.0), peer)
    )
    assert_allclose(got(normal(64)), want(normal(64)), 1e-5)
    assert_array_equal(got(np.zeros(64, "f")), -np.eye(64)[0])


def test_replicas_that_average_inside_skip_together():
    mean = optax.stateless(lambda g, _: jax.lax.pmean(g, "i"))
    tx, params = guarded(optax.chain(mean, adamax(1e-3))), normal(64, dtype="bfloat16")
    grads = normal(2, 3, 64, dtype="bfloat16")
    grads[0, 1, 0] = np.nan
    new, state = jax.vmap(lambda g: train(tx, params, g), axis_name="i")(grads)
    assert_identical(new[0], new[1])
    assert_array_equal([state.skipped, state.applied], [[1, 1], [2, 2]])


@every_format
def test_rows_have_the_norm_of_the_tables_gradient(fmt):
    inner, table = make("addsign", fmt, 0.5), {"t": np.zeros((9, 1), "f")}
    tx, ids = guarded(inner, 16.0), {"t": np.array([3] * 32 + [-6] * 32 + [9])}
    g = np.float32([[1]] * 64 + [[np.nan]])
    step = jax.jit(stepper(tx, rows=ids))
    params, state = step(table, tx.init(table), {"t": g})
    assert state.norm == 64
    assert_array_equal(params["t"][:, 0], -16.0 * (np.arange(9) == 3))
    new, after = step(params, state, {"t": g[::-1]})
    assert_identical((new, after.inner_state), (params, state.inner_state))


@every_format
def test_rows_have_no_table_sized_work(fmt):
    tx = guarded(in_groups(make("adamax", fmt), optax.adamw(0.1)), 1.0)
    params = {"w": jax.ShapeDtypeStruct((10**6, 4), "f"), "b": normal(4)}
    step = jax.jit(
        stepper(tx, rows={"w": np.arange(8), "b": None}), donate_argnums=(0, 1)
    )
    grads = {"w": normal(8, 4), "b": normal(4)}
    compiled = step.lower(params, jax.eval_shape(tx.init, params), grads).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10**5
    if fmt == "full":  # The compact formats have a pass that seldom runs.
        assert "f32[1000000,4]{1,0} select" not in compiled.as_text()


@pytest.mark.parametrize(
    ("fmt", "dtype"), [("8bit", "bfloat16"), ("16bit", "float16"), ("full", "float32")]
)
def test_donated_step_has_no_temporary(fmt, dtype):
    inner, params = make("adamax", fmt, weight_decay=0.1), tree(dtype)
    tx = guarded(optax.partition({0: inner, 1: inner}, [0, 1, 0]), 1.0)
    args = params, jax.eval_shape(tx.init, params), params
    assert_no_temporary(stepper(tx), (0, 1), *args)
    assert is_reshaped(stepper(tx), *args)
    assert "optimization_barrier" not in lowered(stepper(tx), "cuda", *args)


def test_errors():
    tx, p = guarded(adamax(0.1)), jnp.ones(3, "bfloat16")
    with pytest.raises(TypeError, match="tx must be a transformation"):
        guarded(adamax)
    for bad in 0, -1, np.nan, jnp.ones(2):
        with pytest.raises(ValueError, match="max_norm"):
            guarded(SGD, bad)
    with pytest.raises(ValueError, match="needs params"):
        tx.update(p, tx.init(p))
    with pytest.raises(TypeError, match="inner_state"):
        tx.update(p, adamax(0.1).init(p), p)
    with pytest.raises(ValueError, match=r"updates\[0\] has shape"):
        tx.update([p[:1]], tx.init([p]), [p])
    with pytest.raises(ValueError, match="rows needs params"):
        tx.update(jnp.ones(1), tx.init(p), rows=[0])
