"""The steps of rows and of layers, on a mesh."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from optax_sign import guarded, layerwise_step
from tests.devices.meshes import assert_sharded_like, every_mesh, mesh_of
from tests.helpers import assert_identical, make, normal, step_rows
from tests.layers import PARAMS, SGD, X, plain_step, tied


@every_mesh
@pytest.mark.parametrize(
    ("fmt", "table", "batch"),
    [("full", P("y"), P()), ("8bit", P("y", "x"), P("x")), ("16bit", P(), P("x"))],
)
def test_rows(kind, fmt, table, batch):
    tx = make("adamax", fmt, weight_decay=0.1, b2=0.4)
    params, g, ids = (
        {"t": normal(16, 4)},
        {"t": normal(6, 4)},
        np.array([3, 15, 3, -2, 16, 8]),
    )
    run = jax.jit(step_rows, static_argnums=0)
    want = run(tx, params, tx.init(params), g, ids)
    with jax.set_mesh(mesh_of(kind)):
        params = jax.device_put(params, table)
        got = run(
            tx,
            params,
            tx.init(params),
            jax.device_put(g, batch),
            jax.device_put(ids, batch if fmt == "8bit" else P()),
        )
    chex.assert_trees_all_close(*jax.device_get((got, want)), rtol=1e-6)
    assert_sharded_like(params, [got[0], *got[1]])


@every_mesh
@pytest.mark.parametrize(("max_norm", "parts"), [(None, 1), (0.01, 2)])
def test_layers(kind, max_norm, parts):
    def loss(params, x):
        def layer(x, w):
            sharding = (
                jax.typeof(x).sharding if any(jax.typeof(x).sharding.spec) else None
            )
            return jnp.tanh(jnp.dot(x, w, out_sharding=sharding)) * params["gain"][
                None
            ], None

        return (jax.lax.scan(layer, x, params["w"])[0] ** 2).mean()

    tx, params, x = (
        make("addsign", "16bit"),
        {"w": normal(3, 8, 8), "gain": normal(8)},
        normal(4, 8),
    )
    run = jax.jit(layerwise_step(tx, loss, max_norm=max_norm, micro_batches=parts))
    want = run(params, tx.init(params), x)
    gain = P("y") if kind == AxisType.Auto else P()
    with jax.set_mesh(mesh_of(kind)):
        params = jax.device_put(params, {"w": P(None, "x", "y"), "gain": gain})
        got = run(params, tx.init(params), jax.device_put(x, P("x")))
    chex.assert_trees_all_close(*jax.device_get((got[0], want[0])), atol=1e-6)
    assert_sharded_like(params, [got[0], *got[1]])


def test_state_that_is_sharded_over_its_layers_is_refused():
    def loss(w):
        return jax.lax.scan(lambda c, w: (c + w.sum(), None), 0.0, w)[0]

    tx, w = make("adamax"), normal(2, 4)
    with (
        jax.set_mesh(mesh_of(AxisType.Explicit)),
        pytest.raises(ValueError, match="another axis"),
    ):
        jax.jit(layerwise_step(tx, loss))(w, tx.init(jax.device_put(w, P("x"))))


@pytest.mark.parametrize("how", ["pmap", "unchecked", "checked"])
def test_axis_name_keeps_replicas_identical(how, lenient):
    tx = guarded(SGD, 0.01)
    args = PARAMS, jax.device_get(tx.init(PARAMS))
    step = layerwise_step(tx, tied, axis_name="x")
    if how == "pmap":
        got = jax.pmap(lambda x: step(*args, x)[:2], "x")(X.reshape(2, 3, 8))
    else:
        got = jax.jit(
            jax.shard_map(
                lambda args, x: jax.tree.map(lambda y: y[None], step(*args, x)[:2]),
                mesh=mesh_of(),
                in_specs=(P(), P("x")),
                out_specs=P("x"),
                check_vma=how == "checked",
            )
        )(args, X)
    first, second = (jax.tree.map(lambda x, i=i: np.asarray(x)[i], got) for i in (0, 1))
    assert_identical(first, second)
    want = jax.jit(plain_step(tx, tied))(*args, X)[:2]
    chex.assert_trees_all_close(first, want, rtol=1e-5, atol=1e-7)


def test_max_norm_is_global_over_the_shards_of_a_shard_map():
    def loss(w, x, total=lambda x: x):
        return total(jax.lax.scan(lambda x, w: (x * w, None), x, w)[0].sum())

    def local(w, x):
        summed = functools.partial(loss, total=lambda x: jax.lax.psum(x, "y"))
        return layerwise_step(SGD, summed, max_norm=0.01)(w, SGD.init(w), x)[0]

    specs = dict(in_specs=(P(None, "y"), P("y")), out_specs=P(None, "y"))
    w, x = normal(3, 8), normal(8, seed=1)
    got = jax.jit(jax.shard_map(local, mesh=mesh_of(), **specs))(w, x)
    want = plain_step(SGD, loss, max_norm=0.01)(w, SGD.init(w), x)[0]
    np.testing.assert_allclose(got, want, 1e-6)


def test_axis_name_with_weights_that_are_sharded_along_it():
    def loss(w, x, gather=lambda w: w):
        return jax.lax.scan(lambda x, w: (x @ gather(w), None), x, w)[0].mean()

    def local(w, x):
        gather = functools.partial(jax.lax.all_gather, axis_name="x", tiled=True)
        step = layerwise_step(
            SGD, functools.partial(loss, gather=gather), axis_name="x"
        )
        return step(w, SGD.init(w), x)[0]

    specs = dict(in_specs=(P(None, "x"), P("x")), out_specs=P(None, "x"))
    w = normal(3, 8, 8)
    got = jax.jit(jax.shard_map(local, mesh=mesh_of(), **specs))(w, X)
    np.testing.assert_allclose(
        got, plain_step(SGD, loss)(w, SGD.init(w), X)[0], atol=1e-6
    )
