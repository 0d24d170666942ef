"""The steps of rows and of layers, on a mesh."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from optax_sign import layerwise_step
from tests.devices.test_meshes import assert_sharded_like, mesh_of
from tests.helpers import make, normal
from tests.test_rows import step

every_mesh = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])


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
    run = jax.jit(step, static_argnums=0)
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
@pytest.mark.parametrize("max_norm", [None, 0.01])
def test_layers(kind, max_norm):
    def loss(params, x, scan):
        def layer(x, w):
            sharding = (
                jax.typeof(x).sharding if any(jax.typeof(x).sharding.spec) else None
            )
            return jnp.tanh(jnp.dot(x, w, out_sharding=sharding)) * params["gain"][
                None
            ], None

        return (scan(layer, x, params["w"])[0] ** 2).mean()

    tx, params, x = (
        make("addsign", "16bit"),
        {"w": normal(3, 8, 8), "gain": normal(8)},
        normal(4, 8),
    )
    run = jax.jit(layerwise_step(tx, loss, max_norm=max_norm))
    want = run(params, tx.init(params), x)
    gain = P("y") if kind == AxisType.Auto else P()
    with jax.set_mesh(mesh_of(kind)):
        params = jax.device_put(params, {"w": P(None, "x", "y"), "gain": gain})
        got = run(params, tx.init(params), jax.device_put(x, P("x")))
    chex.assert_trees_all_close(*jax.device_get((got[0], want[0])), atol=1e-6)
    assert_sharded_like(params, [got[0], *got[1]])


def test_state_that_is_sharded_over_its_layers_is_refused():
    def loss(w, scan):
        return scan(lambda c, w: (c + w.sum(), None), 0.0, w)[0]

    tx, w = make("adamax"), normal(2, 4)
    with (
        jax.set_mesh(mesh_of(AxisType.Explicit)),
        pytest.raises(ValueError, match="another axis"),
    ):
        jax.jit(layerwise_step(tx, loss))(w, tx.init(jax.device_put(w, P("x"))))
