"""Meshes of the eight host devices, and parameters to place on them."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.helpers import assert_identical, normal

every_mesh = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
PARAMS = {
    "both": normal(16, 32, dtype="bfloat16"),
    "last": normal(3, 8, seed=1),
    "conv": normal(8, 64, 3, 3, dtype="bfloat16"),
    "none": normal(24, dtype="float16"),
}
SPECS = {
    "both": P("x", "y"),
    "last": P(None, ("x", "y")),
    "conv": P("x", "y"),
    "none": P(),
}


def mesh_of(kind=AxisType.Auto, shape=(2, 4)):
    return jax.make_mesh(shape, ("x", "y"), (kind, kind), devices=jax.devices("cpu"))


def place(tree, mesh):
    return jax.device_put(tree, {k: NamedSharding(mesh, s) for k, s in SPECS.items()})


def assert_sharded_like(params, state):
    for tree in state:
        for name, x in tree.items() if isinstance(tree, dict) else ():
            assert x.sharding.is_equivalent_to(params[name].sharding, x.ndim), name


def assert_replicas_equal(tree):
    for x in jax.tree.leaves(tree):
        for shard in x.addressable_shards:
            assert_identical(shard.data, np.asarray(x)[shard.index])
