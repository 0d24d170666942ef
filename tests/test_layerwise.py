"""`layerwise_step` equals the plain step, in less memory, or says why it cannot."""

import gc
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import io_callback
from numpy.testing import assert_allclose, assert_array_equal

from optax_sign import (
    accumulated,
    addsign,
    guarded,
    in_float32,
    layerwise_step,
    scale_by_adamax,
)
from tests.helpers import (
    FORMATS,
    RULES,
    assert_identical,
    cases,
    make,
    names,
    normal,
    wide,
)
from tests.layers import (
    PARAMS,
    SGD,
    X,
    assert_equals_plain,
    block,
    both,
    plain_step,
    tied,
)
from tests.wrappers import jitted, plain

pytestmark = pytest.mark.usefixtures("lenient")


@pytest.mark.parametrize(
    ("rule", "fmt", "wrap"),
    [
        *((rule, fmt, None) for rule in RULES for fmt in FORMATS),
        ("adamax", "8bit", guarded),
        ("addsign", "16bit", in_float32),
    ],
)
def test_every_optimizer_draws_the_plain_steps_noise(rule, fmt, wrap):
    def loss(params, x):
        """Its gradients are exact, so the two steps must agree bit for bit."""
        total, _ = lax.scan(lambda c, w: (c + jnp.sum(w * x), None), 0.0, params["w"])
        return total + jnp.sum(params["embed"] * x)

    def mask(params):
        return jax.tree.map(lambda p: p.ndim > 2, params)

    rate = optax.linear_schedule(2**-6, 2**-7, 1)
    tx = make(rule, fmt, rate, weight_decay=0.5, mask=mask, b1=0.5, seed=3)
    params = {"embed": PARAMS["embed"], "w": PARAMS["blocks"]["w"]}
    params, x = optax.tree.cast(params, "bfloat16"), np.round(4 * normal(8, 8))
    got, want = both(wrap(tx) if wrap else tx, loss, params, x)
    assert_identical(got[0], want[0])
    chex.assert_trees_all_close(got[1], want[1], rtol=1e-6 if fmt == "full" else 0)


def test_each_layer_has_noise_of_its_own():
    def loss(w):
        return lax.scan(lambda c, w: (c + w.astype("f").sum(), None), 0.0, w)[0]

    tx, w = make("adamax", "full", 2**-9), jnp.ones((2, 4096), "bfloat16")
    step, state = jax.jit(layerwise_step(tx, loss)), tx.init(w)
    for _ in range(100):
        w, state, _ = step(w, state)
    assert abs(np.corrcoef(wide(w))[0, 1]) < 0.15
    assert wide(w).mean() == pytest.approx(1 - 100 * 2**-9, abs=0.003)


def closes_over_things(params, x):
    mask, gain, ids = x > 0, 2 * params["more"][0], jnp.arange(8)[::-1]

    def layer(h, p):
        return jnp.where(mask, block(h @ params["embed"], p)[0] * gain, x)[:, ids], None

    return (lax.scan(layer, x, params["blocks"])[0] ** 2).mean()


def skips_the_scan(params, x):
    x = x @ params["embed"]
    return (x * lax.scan(block, x, params["blocks"], reverse=True, unroll=2)[0]).mean()


def carries_integers_and_keys(params, x):
    def layer(carry, xs):
        key, fresh = jax.random.split(carry["key"])
        keep = jax.random.bernoulli(xs[1], 0.8, x.shape) * jax.random.uniform(fresh)
        h = keep * block(carry["h"], xs[0])[0] * carry["n"]
        return {"h": h, "n": carry["n"] + 1, "key": key}, carry["n"]

    keys = jax.random.split(jax.random.key(0), len(params["blocks"]["w"]))
    init = {"h": x @ params["embed"], "n": 1, "key": jax.random.key(1)}
    carry, ns = lax.scan(layer, init, (params["blocks"], keys))
    return carry["h"].sum() / ns.sum()


def outputs_per_layer(params, x):
    def layer(x, p):
        return block(x, p)[0], {"x": x, "penalty": (p["w"] ** 2).sum()}

    _, ys = lax.scan(layer, x @ params["embed"], params["blocks"])
    return ys["x"].var() + ys["penalty"] @ np.float32([0.1, 0.2, 0.3])


def sums_from_a_python_zero(params, x):
    def layer(carry, p):
        return (block(carry[0], p)[0], carry[1] + carry[0].var()), None

    return lax.scan(layer, (x @ params["embed"], 0), params["blocks"])[0][1]


def keeps_a_python_number_weak(params, x):
    def layer(carry, w):
        return (carry[0] * w.astype("bfloat16") * carry[1], carry[1] / 2), None

    return (
        lax.scan(layer, (x[0].astype("bfloat16"), 1.0), params["more"])[0][0]
        .astype("f")
        .sum()
    )


def scans_twice(params, x):
    x, _ = lax.scan(lambda x, g: (x * g, None), x, params["more"])
    return tied(params, x)


def changes_one_stack(params, x):
    blocks = params["blocks"] | {"b": 2 * params["blocks"]["b"][::-1]}
    return tied(params | {"blocks": blocks}, x)


def ignores_the_scan(params, x):
    lax.scan(block, x, params["blocks"])
    return (x @ params["embed"]).mean()


def hides_the_scan(params, x):
    return jax.jit(jax.checkpoint(jax.jit(tied)))(params, x)


def maps_over_examples(params, x):
    return jax.vmap(tied, (None, 0))(params, x).mean()


def reads_a_stack_outside(params, x):
    return tied(params, x) + (params["blocks"]["w"] ** 2).sum()


def reads_a_stack_in_the_layer(params, x):
    def layer(x, p):
        return block(x + params["blocks"]["b"][0], p)

    return lax.scan(layer, x, params["blocks"])[0].var()


def shares_layers(params, x):
    return scans_twice(params, x) + tied(params, -x)


def has_xs_of_the_batch(params, x):
    def layer(h, xs):
        return block(h, xs[0])[0] * xs[1], None

    xs = params["blocks"], jnp.stack([x, x @ params["embed"], -x])
    return lax.scan(layer, jnp.ones_like(x) * params["more"][0], xs)[0].var()


def passes_a_stack_through(params, x):
    x, blocks = lax.scan(lambda x, p: (block(x, p)[0], p), x, params["blocks"])
    return lax.scan(
        block,
        x * lax.scan(lambda c, g: (c * g, None), 1.0 + x[0], params["more"])[0],
        blocks,
    )[0].var()


def calls_out_on_data(params, x):
    """Neither call has a derivative, and neither needs one."""

    def layer(carry, p):
        h, data = carry
        data = lax.while_loop(lambda d: d.max() > 0.5, lambda d: d / 2, data)
        data = jax.pure_callback(np.cos, data, data, vmap_method="expand_dims")
        return (block(h * data * gain, p)[0], data), None

    gain = lax.stop_gradient(params["more"][0])
    gain = jax.pure_callback(np.sin, gain, gain)
    return lax.scan(layer, (x, x), params["blocks"])[0][0].var()


def has_a_rule_of_its_own(params, x):
    double = jax.custom_vjp(lambda x: x)
    double.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))
    layer = jax.checkpoint(lambda x, p: block(jax.nn.relu(double(x)), p))
    return lax.scan(layer, double(x @ params["embed"]), params["blocks"])[0].var()


def penalizes_a_gradient(params, x):
    return jax.grad(tied, 1)(params, x).var()


LOSSES = [
    hides_the_scan,
    reads_a_stack_outside,
    has_a_rule_of_its_own,
    changes_one_stack,
    sums_from_a_python_zero,
    tied,
    keeps_a_python_number_weak,
    ignores_the_scan,
    maps_over_examples,
    reads_a_stack_in_the_layer,
    shares_layers,
    passes_a_stack_through,
    penalizes_a_gradient,
]
# These have values that micro-batches share, and others that they do not.
SPLIT = [
    closes_over_things,
    skips_the_scan,
    carries_integers_and_keys,
    outputs_per_layer,
    scans_twice,
    has_xs_of_the_batch,
    calls_out_on_data,
]


@pytest.mark.parametrize(
    ("loss", "parts"),
    cases(
        [*((f, 1) for f in LOSSES[:5]), *((f, 3) for f in SPLIT)],
        [(f, 1) for f in LOSSES[5:] + SPLIT],
    ),
)
def test_equals_the_plain_step(loss, parts):
    assert_equals_plain(loss, micro_batches=parts)


def test_stacks_may_be_cast_and_lie_on_another_axis():
    def loss(params, x):
        w = jnp.moveaxis(params["w"].astype("float32"), 1, 0)
        return lax.scan(block, x, {"w": w, "b": params["b"].T})[0].var()

    params = {"w": normal(8, 3, 8, dtype="float16"), "b": normal(8, 3)}
    got, want = both(optax.sgd(0.1, 0.5), loss, params, X)
    chex.assert_trees_all_close(got, want, rtol=2e-3, atol=1e-4)
    text = (
        jax.jit(layerwise_step(SGD, loss)).lower(params, SGD.init(params), X).as_text()
    )
    assert "3x8x8x" not in text and "8x3x8xf32" not in text


@pytest.mark.parametrize("layers", [0, 1])
def test_stacks_of_one_layer_or_none(layers):
    blocks = jax.tree.map(lambda x: x[:layers], PARAMS["blocks"])
    assert_equals_plain(tied, PARAMS | {"blocks": blocks}, tx=optax.sgd(0.1, 0.5))


def groups(**parts):
    return optax.partition(parts, {"embed": "a", "blocks": "b", "more": "a"})


def matrices(params):
    return jax.tree.map(lambda p: p.ndim > 2, params)


SIGN, CLIP = make("addsign", weight_decay=0.1), optax.clip_by_global_norm(0.01)
OPTIMIZERS = {
    "adamw": optax.adamw(optax.linear_schedule(0.01, 0, 3), eps=1e-3, mask=matrices),
    "guarded groups": guarded(groups(a=SGD, b=SIGN), 0.01),
    "frozen stack": guarded(groups(a=SGD, b=optax.set_to_zero()), lambda t: 0.01 + t),
    "guarded inside": in_float32(optax.chain(guarded(SGD, 0.01), optax.ema(0.5))),
    "inject": in_float32(optax.inject_hyperparams(addsign)(0.1)),
    "masked": optax.chain(optax.clip(0.01), optax.masked(SIGN, matrices)),
    "clips the rest": groups(a=optax.chain(CLIP, SGD), b=SGD),
    "accumulated": accumulated(SGD, 2),
}


@pytest.mark.parametrize("name", names(OPTIMIZERS, "adamw", "inject", "masked"))
def test_any_elementwise_optimizer(name):
    assert_equals_plain(scans_twice if "guarded" in name else tied, tx=OPTIMIZERS[name])


def test_the_whole_recipe():
    tx = guarded(groups(a=SGD, b=SIGN), 0.01)
    assert_equals_plain(closes_over_things, tx=tx, micro_batches=2)


def has_three_layers(params):
    return jax.tree.map(lambda p: p.shape[0] == 3, params)


def has_no_axis_of_one(params):
    return jax.tree.map(lambda p: 1 not in p.shape, params)


def is_large(params):
    return jax.tree.map(lambda p: p.squeeze().size > 20, params)


@pytest.mark.parametrize(
    ("mask", "wrap"),
    [
        (has_three_layers, lambda tx: tx),
        (has_no_axis_of_one, lambda tx: groups(a=SGD, b=tx)),
        (is_large, lambda tx: guarded(jitted(tx))),
    ],
)
def test_our_masks_see_whole_stacks(mask, wrap):
    assert_equals_plain(tied, tx=wrap(make("addsign", weight_decay=1.0, mask=mask)))


@pytest.mark.parametrize("setup", ["refs", "jitted refs", "disable_jit"])
def test_other_ways_to_call(setup):
    def loss(w, x):
        return lax.scan(lambda x, w: (x * w, None), x, w)[0].sum(), {"name": "tiny"}

    step, w = layerwise_step(SGD, loss, has_aux=True), jnp.full((2, 2), 2.0)

    def run(w):
        new, _, (_, aux) = step(w, SGD.init(w), jnp.ones(2))
        assert aux == {"name": "tiny"}
        return new

    run = jax.jit(run) if setup == "jitted refs" else run
    with jax.disable_jit(setup == "disable_jit"):
        assert_allclose(run(jax.new_ref(w) if "refs" in setup else w), 1.8)


def by_leaf(fn):
    return optax.stateless(lambda g, _: jax.tree.map(fn, g))


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(CLIP, SIGN),
        optax.clip_by_block_rms(1.0),
        optax.apply_if_finite(SGD, 3),
        optax.lamb(0.1),
        optax.adafactor(0.1),
        optax.contrib.prodigy(),
        optax.flatten(SIGN),
        optax.add_noise(0.1, 0.5, key=0),
        optax.chain(optax.scale(2.0), guarded(SGD, 1.0)),
        groups(a=SGD, b=guarded(SGD, 1.0)),
        accumulated(guarded(SGD), 2),
        by_leaf(lambda g: (g.T * jnp.arange(g.shape[0])).T),
        by_leaf(lambda g: g / g.size),
        by_leaf(lambda g: g.cumsum(0)),
        by_leaf(lambda g: g[::-1]),
        by_leaf(lambda g: g.at[0].set(0)),
        optax.adamw(0.1, mask=has_three_layers),
        optax.adamw(0.1, mask=has_no_axis_of_one),
        plain(make("addsign", weight_decay=0.1, mask=has_no_axis_of_one)),
        optax.partition({True: SGD, False: optax.sgd(0.5)}, has_three_layers),
        optax.partition(
            {True: SIGN, False: make("addsign", "full", 0.5)}, has_no_axis_of_one
        ),
        optax.stateless(lambda g, _: optax.tree.scale(g["embed"].max(), g)),
    ],
)
def test_an_optimizer_that_couples_layers_is_refused(tx):
    with pytest.raises(TypeError, match=r"each layer alone.*guarded.*plain step"):
        jax.eval_shape(lambda p: layerwise_step(tx, tied)(p, tx.init(p), X), PARAMS)


@pytest.mark.parametrize(("loss", "max_norm"), [(scans_twice, 0.01), (tied, 100.0)])
def test_max_norm_clips_by_the_global_norm(loss, max_norm):
    assert_equals_plain(loss, tx=SIGN, max_norm=max_norm)


def test_max_norm_keeps_the_dtypes_of_another_librarys_state():
    tx, params = optax.adam(0.1), optax.tree.cast(PARAMS, "bfloat16")
    step, state = layerwise_step(tx, tied, max_norm=1.0), tx.init(params)
    new = jax.eval_shape(step, params, state, X)
    chex.assert_trees_all_equal_dtypes(new[:2], (params, state))


def test_the_norm_is_float64_in_x64_mode(x64):
    got, want = both(guarded(SGD, 0.01), tied, optax.tree.cast(PARAMS, "float64"), X)
    chex.assert_trees_all_close(got, want, rtol=1e-12)


@pytest.mark.parametrize("guard", [None, "max_norm", "guarded"])
def test_a_nan_shows_or_is_skipped(guard):
    tx = guarded(SIGN) if guard == "guarded" else SIGN
    step = layerwise_step(tx, tied, max_norm=1.0 if guard == "max_norm" else None)
    params, state, value = jax.jit(step)(PARAMS, tx.init(PARAMS), X * np.nan)
    assert np.isnan(value)
    if guard is None:
        assert np.isnan(params["blocks"]["w"]).all()
        return
    if guard == "guarded":
        assert state.skipped == 1 and np.isnan(state.norm)
        state = state.inner_state
    assert_identical((params, state), (PARAMS, SIGN.init(PARAMS)))


def test_aux_may_read_the_stacks_and_integers_stay():
    def loss(params, x):
        xs = params["blocks"], params["n"]
        x, _ = lax.scan(lambda x, xs: (block(x, xs[0])[0] * xs[1], None), x, xs)
        return x.mean(), {"size": abs(params["blocks"]["w"]).sum()}

    params = PARAMS | {"n": np.int32([1, 2, 3])}
    assert_equals_plain(loss, params, tx=SIGN, has_aux=True)


def test_what_is_only_logged_is_not_differentiated():
    """The norm has no derivative at zero."""

    def loss(params, x):
        def layer(carry, p):
            norm = jnp.linalg.norm(p["b"])
            return (block(carry[0], p)[0], carry[1] + norm), norm

        start = x, jnp.linalg.norm(params["more"])
        (x, total), norms = lax.scan(layer, start, params["blocks"])
        return x.var() + lax.stop_gradient(start[1]), (total, norms)

    params = jax.tree.map(lambda p: p * (p.ndim > 2), PARAMS)
    got = jax.jit(layerwise_step(SGD, loss, has_aux=True))(params, SGD.init(params), X)
    want = jax.jit(
        plain_step(SGD, lambda p, x: lax.scan(block, x, p["blocks"])[0].var())
    )
    chex.assert_trees_all_close(got[0], want(params, SGD.init(params), X)[0], atol=1e-6)


@pytest.mark.parametrize("parts", [1, 2])
def test_effects_happen_once(parts):
    calls, counter = [], jax.new_ref(jnp.zeros(()))

    def fetch():
        calls.append("before")
        return np.float32(2)

    def loss(params, x):
        def layer(x, p):
            io_callback(lambda: calls.append("layer"), None)
            return block(x, p)

        if parts == 1:
            counter[...] += 1
        x = x @ params["embed"] * io_callback(fetch, np.float32(0))
        value = lax.scan(layer, x, params["blocks"])[0].var()
        jax.debug.callback(lambda: calls.append("after"))
        return value

    tx = guarded(SGD)
    step = jax.jit(layerwise_step(tx, loss, micro_batches=parts))
    jax.block_until_ready(step(PARAMS, tx.init(PARAMS), X))
    jax.effects_barrier()
    assert sorted(calls) == sorted(["before", "after", *["layer"] * 3] * parts)
    assert counter[...] == (parts == 1)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_micro_batches_have_keys_and_aux_of_their_own(impl, request):
    request.addfinalizer(
        lambda: jax.config.update("jax_default_prng_impl", "threefry2x32")
    )
    jax.config.update("jax_default_prng_impl", impl)

    def loss(params, batch, key, table, *, raw):
        noise = jax.random.key_data(key), jax.random.key_data(raw[1])
        return tied(params, batch["x"]), (batch["x"], noise, table)

    key, table = jax.random.key(0), np.uint32([[1, 2]])
    raw = jax.random.split(jax.random.PRNGKey(1))
    step = jax.jit(layerwise_step(SGD, loss, has_aux=True, micro_batches=3))
    value, aux = step(PARAMS, SGD.init(PARAMS), {"x": X}, key, table, raw=raw)[2]
    assert_allclose(value, tied(PARAMS, X), 1e-5)
    assert_array_equal(aux[0], X.reshape(3, 2, 8))
    for got, source in zip(aux[1], (key, raw[1]), strict=True):
        want = [jax.random.key_data(jax.random.fold_in(source, i)) for i in range(3)]
        assert_array_equal(got, want)
    assert_array_equal(aux[2], [table] * 3)


def test_axis_name_averages_before_it_clips():
    tx = guarded(SGD, 0.01)
    step = layerwise_step(tx, tied, axis_name="i")
    args = PARAMS, tx.init(PARAMS)
    got = jax.jit(jax.vmap(lambda x: step(*args, x)[:2], axis_name="i"))(
        X.reshape(2, 3, 8)
    )
    first, second = (jax.tree.map(lambda x, i=i: x[i], got) for i in range(2))
    assert_identical(first, second)
    want = jax.jit(plain_step(tx, tied))(*args, X)[:2]
    chex.assert_trees_all_close(first, want, rtol=1e-5, atol=1e-7)


def test_a_call_outside_jit_leaks_nothing():
    def loss(w, x):
        return lax.scan(lambda x, w: (x * w, None), x, w)[0]

    gc.freeze()  # Or each search for leaks would scan all of JAX's caches.
    params = jnp.ones(3)
    state = SIGN.init(params)
    refs = weakref.ref(params), weakref.ref(state.mu)
    with jax.checking_leaks():
        new = layerwise_step(SIGN, loss)(params, state, 2.0)[0]
    del params, state
    gc.collect()
    gc.unfreeze()
    assert [ref() for ref in refs] == [None, None]
    assert_allclose(new, 1 - 0.1 * (4 + 0.1), 1e-6)


def test_a_python_number_is_a_weight():
    def loss(params):
        return lax.scan(lambda x, w: (x * w, None), params["x"], params["w"])[0]

    params = {"x": 1.0, "w": np.float32([2])}
    assert_allclose(layerwise_step(SGD, loss)(params, SGD.init(params))[0]["x"], 0.8)


def test_a_loss_may_still_take_a_scan():
    def loss(params, x, scan=lax.scan):
        return scan(block, x, params["blocks"])[0].var()

    assert_equals_plain(loss)


@pytest.mark.parametrize(
    ("dtype", "max_norm", "limit"),
    [("float32", None, 7.0), ("float32", 1.0, 7.0), ("bfloat16", None, 5.0)],
)
def test_bytes_per_parameter(dtype, max_norm, limit):
    if dtype == "bfloat16" and jax.__version_info__ < (0, 12):
        pytest.skip("XLA on CPU widens bfloat16 stacks before jax 0.12.")
    tx = make("cautious", "8bit")
    assert (
        bytes_of(layerwise_step(tx, lean_loss, max_norm=max_norm), tx, dtype) <= limit
    )


def lean_loss(params, tokens):
    def layer(x, w):
        return x + jnp.tanh(x @ w.astype("float32")), None

    embed = params["embed"].astype("float32")
    x, _ = lax.scan(jax.checkpoint(layer), embed[tokens], params["blocks"])
    return jax.nn.logsumexp(x @ embed.T, -1).mean()


def bytes_of(step, tx, dtype, tokens=16):
    """Per parameter, for arguments and temporaries."""
    shapes = {"embed": (512, 512), "blocks": (24, 512, 512)}
    params = {k: jax.ShapeDtypeStruct(shape, dtype) for k, shape in shapes.items()}
    args = params, jax.eval_shape(tx.init, params), np.zeros(tokens, "int32")
    memory = (
        jax.jit(step, donate_argnums=(0, 1)).lower(*args).compile().memory_analysis()
    )
    return (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / (25 * 512**2)


@pytest.mark.skipif(
    jax.__version_info__ < (0, 12), reason="XLA widens bfloat16 stacks."
)
@pytest.mark.parametrize(
    ("every", "layerwise", "limit"), [(1, False, 7.0), (4, False, 11.0), (4, True, 5.2)]
)
def test_bytes_of_the_whole_recipe(every, layerwise, limit):
    tx = guarded(make("adamax", "8bit"), 1.0)
    if layerwise:
        step = layerwise_step(tx, lean_loss, micro_batches=every)
    else:
        tx = accumulated(tx, every) if every > 1 else tx
        step = plain_step(tx, lean_loss)
    assert bytes_of(step, tx, "bfloat16") <= limit


def counts_in_a_ref(params, x, calls=None):
    calls = jax.new_ref(jnp.zeros(())) if calls is None else calls

    def layer(x, p):
        calls[...] += 1
        return block(x * calls[...], p)

    return lax.scan(layer, x, params["blocks"])[0].sum()


def fetches_in_the_layer(params, x):
    def layer(x, p):
        return block(x * io_callback(lambda: np.float32(2), np.float32(0)), p)

    return lax.scan(layer, x, params["blocks"])[0].sum()


@pytest.mark.parametrize(
    ("loss", "match"),
    [
        (
            lambda p, x: block(x, jax.tree.map(lambda w: w[0], p["blocks"]))[0].sum(),
            "plain step",
        ),
        (lambda p, x: tied(p, x) + tied(p, x), "shared weights"),
        (counts_in_a_ref, "makes a ref"),
        (fetches_in_the_layer, "io_callback.*run it again"),
        (lambda p, x: (tied(p, x), 0), "has_aux"),
        (lambda p, x: tied(p, x)[None], "scalar"),
    ],
)
def test_a_loss_that_cannot_go_by_layers_is_refused(loss, match):
    with pytest.raises((ValueError, TypeError), match=match):
        jax.eval_shape(layerwise_step(SGD, loss), PARAMS, SGD.init(PARAMS), X)


def test_bad_arguments():
    with pytest.raises(TypeError, match="tx must be a transformation"):
        layerwise_step(None, tied)
    with pytest.raises(TypeError, match="direction"):
        layerwise_step(scale_by_adamax(), tied)
    with pytest.raises(ValueError, match="max_norm"):
        layerwise_step(SIGN, tied, max_norm=0)
    for bad in 0, 1.5:
        with pytest.raises(ValueError, match="micro_batches"):
            layerwise_step(SIGN, tied, micro_batches=bad)
    step, state = layerwise_step(SIGN, tied, micro_batches=4), SIGN.init(PARAMS)
    with pytest.raises(ValueError, match=r"batch\['x'\] has shape \(6, 8\)"):
        step(PARAMS, state, {"x": X})
    with pytest.raises(TypeError, match="inputs and labels together"):
        step = layerwise_step(SIGN, lambda p, x, y: tied(p, x * y), micro_batches=2)
        step(PARAMS, state, X, jnp.array(X))
    with pytest.raises(ValueError, match="needs arrays to split"):
        step(PARAMS, state, 1.0)
    with pytest.raises(TypeError, match=r"state does not fit.*set_moments"):
        step(PARAMS, make("adamax").init(PARAMS), X)
    with pytest.raises(ValueError, match="run it again"):
        layerwise_step(SIGN, counts_in_a_ref)(
            PARAMS, state, X, jax.new_ref(jnp.zeros(()))
        )
    with pytest.raises(ValueError, match="out of order"):
        step = layerwise_step(SIGN, counts_in_a_ref, micro_batches=2)
        step(PARAMS, state, X, jax.new_ref(jnp.zeros(())))
