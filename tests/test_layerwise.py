"""`layerwise_step` equals the plain step, in less memory, or says why it cannot."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from jax import lax

from benchmarks.transformer import Transformer
from optax_sign import layerwise_step, scale_by_adamax
from tests.helpers import assert_identical, every_optimizer, make, normal, stepper, wide

pytestmark = pytest.mark.usefixtures("lenient")
X = normal(5, 8, seed=9)
PARAMS = {
    "embed": normal(8, 8) / 3,
    "blocks": {"w": normal(3, 8, 8, seed=1) / 3, "b": normal(3, 8, seed=2)},
    "more": normal(2, 8, seed=3),
}


def block(x, p):
    return jnp.tanh(x @ p["w"] + p["b"]), None


def tied(params, x, scan=lax.scan):
    x, _ = scan(block, x @ params["embed"], params["blocks"])
    return jnp.mean((x @ params["embed"].T) ** 2)


def plain_step(tx, loss, max_norm=None, has_aux=False):
    def step(params, state, *args):
        value, grads = jax.value_and_grad(loss, has_aux=has_aux, allow_int=True)(
            params, *args
        )
        if max_norm:
            grads, _ = optax.clip_by_global_norm(max_norm).update(grads, ())
        return *stepper(tx)(params, state, grads), value

    return step


def both(tx, loss, params, *args, **options):
    """The results of two layer-wise steps, and of two plain ones."""

    def twice(step):
        step = jax.jit(step)
        return step(*step(params, tx.init(params), *args)[:2], *args)

    return twice(layerwise_step(tx, loss, **options)), twice(
        plain_step(tx, loss, **options)
    )


def assert_equals_plain(loss, params=PARAMS, *args, **options):
    # AddSign's step shows the gradient's size, which AdaMax's would hide.
    got, want = both(
        make("addsign", weight_decay=0.1), loss, params, *args or [X], **options
    )
    chex.assert_trees_all_close(got, want, rtol=1e-4, atol=1e-6)
    assert got[1].count == 2


@every_optimizer
def test_every_optimizer_draws_the_plain_steps_noise(rule, fmt):
    def loss(params, x, scan=lax.scan):
        """Its gradients are exact, so the two steps must agree bit for bit."""
        total, _ = scan(
            lambda c, p: (c + jnp.sum(p["w"] * x + p["b"] * x[0]), None),
            0.0,
            params["blocks"],
        )
        return total + jnp.sum(params["embed"] * x)

    def mask(params):
        return jax.tree.map(lambda p: p.ndim > 2, params)

    rate = optax.linear_schedule(2**-6, 2**-7, 1)
    tx = make(rule, fmt, rate, weight_decay=0.5, mask=mask, b1=0.5, seed=3)
    params, x = optax.tree.cast(PARAMS, "bfloat16"), np.round(4 * normal(8, 8))
    got, want = both(tx, loss, params, x)
    assert_identical(got[0], want[0])
    chex.assert_trees_all_close(got[1], want[1], rtol=1e-6 if fmt == "full" else 0)


def test_each_layer_has_noise_of_its_own():
    def loss(w, scan):
        return scan(lambda c, w: (c + w.astype("f").sum(), None), 0.0, w)[0]

    tx, w = make("adamax", "full", 2**-9), jnp.ones((2, 4096), "bfloat16")
    step, state = jax.jit(layerwise_step(tx, loss)), tx.init(w)
    for _ in range(100):
        w, state, _ = step(w, state)
    assert abs(np.corrcoef(wide(w))[0, 1]) < 0.15
    assert wide(w).mean() == pytest.approx(1 - 100 * 2**-9, abs=0.003)


def closes_over_things(params, x, scan=lax.scan):
    mask, gain, ids = x > 0, 2 * params["more"][0], jnp.arange(8)[::-1]

    def layer(h, p):
        return jnp.where(mask, block(h @ params["embed"], p)[0] * gain, x)[:, ids], None

    return (scan(layer, x, params["blocks"])[0] ** 2).mean()


def skips_the_scan(params, x, scan=lax.scan):
    x = x @ params["embed"]
    return (x * scan(block, x, params["blocks"], reverse=True, unroll=2)[0]).mean()


def carries_integers_and_keys(params, x, scan=lax.scan):
    def layer(carry, xs):
        key, fresh = jax.random.split(carry["key"])
        keep = jax.random.bernoulli(xs[1], 0.8, x.shape) * jax.random.uniform(fresh)
        h = keep * block(carry["h"], xs[0])[0] * carry["n"]
        return {"h": h, "n": carry["n"] + 1, "key": key}, carry["n"]

    keys = jax.random.split(jax.random.key(0), len(params["blocks"]["w"]))
    init = {"h": x @ params["embed"], "n": 1, "key": jax.random.key(1)}
    carry, ns = scan(layer, init, (params["blocks"], keys))
    return carry["h"].sum() / ns.sum()


def outputs_per_layer(params, x, scan=lax.scan):
    def layer(x, p):
        return block(x, p)[0], {"x": x, "penalty": (p["w"] ** 2).sum()}

    _, ys = scan(layer, x @ params["embed"], params["blocks"])
    return ys["x"].var() + ys["penalty"] @ np.float32([0.1, 0.2, 0.3])


def sums_from_a_python_zero(params, x, scan=lax.scan):
    def layer(carry, p):
        return (block(carry[0], p)[0], carry[1] + carry[0].var()), None

    return scan(layer, (x @ params["embed"], 0), params["blocks"])[0][1]


def keeps_a_python_number_weak(params, x, scan=lax.scan):
    def layer(carry, w):
        return (carry[0] * w.astype("bfloat16") * carry[1], carry[1] / 2), None

    return (
        scan(layer, (x[0].astype("bfloat16"), 1.0), params["more"])[0][0]
        .astype("f")
        .sum()
    )


def scans_twice(params, x, scan=lax.scan):
    x, _ = scan(lambda x, g: (x * g, None), x, params["more"])
    return tied(params, x, scan)


def changes_one_stack(params, x, scan=lax.scan):
    blocks = params["blocks"] | {"b": 2 * params["blocks"]["b"][::-1]}
    return tied(params | {"blocks": blocks}, x, scan)


def ignores_the_scan(params, x, scan=lax.scan):
    scan(block, x, params["blocks"])
    return (x @ params["embed"]).mean()


@pytest.mark.parametrize(
    "loss",
    [
        tied,
        closes_over_things,
        skips_the_scan,
        carries_integers_and_keys,
        outputs_per_layer,
        sums_from_a_python_zero,
        keeps_a_python_number_weak,
        scans_twice,
        changes_one_stack,
        ignores_the_scan,
    ],
)
def test_equals_the_plain_step(loss):
    assert_equals_plain(loss)


@pytest.mark.parametrize(
    ("loss", "max_norm"),
    [(closes_over_things, 0.01), (scans_twice, 0.01), (tied, 100.0)],
)
def test_max_norm_clips_by_the_global_norm(loss, max_norm):
    assert_equals_plain(loss, max_norm=max_norm)


@pytest.mark.parametrize("max_norm", [None, 1.0])
def test_a_nan_is_not_hidden(max_norm):
    tx = make("adamax", "8bit")
    step = jax.jit(layerwise_step(tx, tied, max_norm=max_norm))
    assert np.isnan(step(PARAMS, tx.init(PARAMS), X * np.nan)[0]["blocks"]["w"]).all()


def test_aux_may_read_the_stacks_and_integers_stay():
    def loss(params, x, scan=lax.scan):
        xs = params["blocks"], params["n"]
        x, _ = scan(lambda x, xs: (block(x, xs[0])[0] * xs[1], None), x, xs)
        return x.mean(), {"size": abs(params["blocks"]["w"]).sum()}

    assert_equals_plain(loss, PARAMS | {"n": np.int32([1, 2, 3])}, has_aux=True)


def test_linen():
    dense = nn.Dense(
        8, kernel_init=nn.with_partitioning(nn.initializers.normal(0.3), (None, "x"))
    )
    params = jax.vmap(dense.init, (0, None))(jax.random.split(jax.random.key(0), 3), X)

    def loss(params, x, scan=lax.scan):
        return scan(lambda x, p: (nn.tanh(dense.apply(p, x)), None), x, params)[0].var()

    assert_equals_plain(loss, params)


def test_nnx():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    keys = jax.random.split(jax.random.key(0), 3)
    blocks = nnx.vmap(lambda key: nnx.Linear(8, 8, rngs=nnx.Rngs(key)))(keys)

    class Model(nnx.Module):
        def __init__(self):
            self.blocks, self.head = blocks, nnx.Linear(8, 1, rngs=nnx.Rngs(1))

    graph, params = nnx.split(Model())

    def loss(params, x, scan=lax.scan):
        model = nnx.merge(graph, params)
        layer, stacked = nnx.split(model.blocks)
        x, _ = scan(lambda x, p: (nnx.tanh(nnx.merge(layer, p)(x)), None), x, stacked)
        return model.head(x).var()

    assert_equals_plain(loss, params)


def test_equinox_with_functions_as_leaves():
    keys = jax.random.split(jax.random.key(0), 3)
    model = eqx.filter_vmap(lambda key: eqx.nn.MLP(8, 8, 4, 1, key=key))(keys)
    arrays, static = eqx.partition(model, eqx.is_array)

    def loss(model, x, scan=lax.scan):
        stacked = eqx.filter(model, eqx.is_array)
        return scan(
            lambda x, p: (jax.vmap(eqx.combine(p, static))(x), None), x, stacked
        )[0].var()

    tx = make("addsign")
    got, *_ = eqx.filter_jit(layerwise_step(tx, loss))(model, tx.init(arrays), X)
    want, *_ = jax.jit(plain_step(tx, loss))(arrays, tx.init(arrays), X)
    assert got.activation is model.activation
    chex.assert_trees_all_close(eqx.filter(got, eqx.is_array), want, atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "max_norm", "limit"),
    [("float32", None, 7.0), ("float32", 1.0, 7.0), ("bfloat16", None, 5.0)],
)
def test_bytes_per_parameter(dtype, max_norm, limit):
    if dtype == "bfloat16" and jax.__version_info__ < (0, 12):
        pytest.skip("XLA on CPU widens bfloat16 stacks before jax 0.12.")
    model, tx = Transformer(1024, 16, 256, 4, 24), make("cautious", "8bit")
    params = jax.eval_shape(lambda: model.init(jax.random.key(0), dtype))
    step = jax.jit(
        layerwise_step(tx, model.loss, max_norm=max_norm), donate_argnums=(0, 1)
    )
    args = params, jax.eval_shape(tx.init, params), np.zeros((1, 17), "int32")
    memory = step.lower(*args).compile().memory_analysis()
    used = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    assert used / sum(p.size for p in jax.tree.leaves(params)) <= limit


def counts_in_a_ref(params, x, scan):
    calls = jax.new_ref(jnp.zeros(()))

    def layer(x, p):
        calls[...] += 1
        return block(x * calls[...], p)

    return scan(layer, x, params["blocks"])[0].sum()


def in_layer(params, x, scan):
    return scan(lambda x, p: (x + params["blocks"]["b"][0], None), x, params["blocks"])[
        0
    ].sum()


@pytest.mark.parametrize(
    ("loss", "match"),
    [
        (lambda p, x, scan: tied(p, x), "never called the scan"),
        (
            lambda p, x, scan: tied(p, x, scan) + p["blocks"]["w"].sum(),
            r"\['w'\] is also used outside",
        ),
        (counts_in_a_ref, "closes over a ref"),
        (in_layer, r"\['b'\] is also used outside"),
        (lambda p, x, scan: tied(p, x, scan) + tied(p, x, scan), "scanned twice"),
        (
            lambda p, x, scan: tied(optax.tree.cast(p, "bfloat16"), x, scan),
            "inside the layer",
        ),
        (
            lambda p, x, scan: jax.vmap(lambda x: tied(p, x, scan))(x).sum(),
            "from loss itself",
        ),
        (lambda p, x, scan: jax.jit(lambda: tied(p, x, scan))(), "from loss itself"),
        (lambda p, x, scan: jax.grad(tied, 1)(p, x, scan).sum(), "from loss itself"),
        (lambda p, x, scan: (tied(p, x, scan), 0), "has_aux"),
        (lambda p, x, scan: tied(p, x, scan)[None], "scalar"),
    ],
)
def test_a_loss_that_would_lose_a_gradient_is_refused(loss, match):
    tx = make("adamax")
    with pytest.raises((ValueError, TypeError), match=match):
        jax.eval_shape(layerwise_step(tx, loss), PARAMS, tx.init(PARAMS), X)


def test_bad_arguments():
    for tx in optax.adamw(0.1), optax.chain(optax.clip(1.0), scale_by_adamax()), None:
        with pytest.raises(TypeError, match="max_norm"):
            layerwise_step(tx, tied)
    with pytest.raises(TypeError, match="direction"):
        layerwise_step(scale_by_adamax(), tied)
    with pytest.raises(ValueError, match="max_norm"):
        layerwise_step(make("adamax"), tied, max_norm=0)
