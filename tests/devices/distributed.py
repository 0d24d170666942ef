"""One of the two processes of test_meshes.py."""

import hashlib
import sys

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.helpers import KINDS, make, normal, train


def digest(devices):
    """Trains with every optimizer on sharded weights, and hashes all that results."""
    mesh, grads = Mesh(devices, "x"), normal(3, 8, 16, dtype="bfloat16")
    sharding = NamedSharding(mesh, P(None, "x"))
    grads = jax.make_array_from_callback(grads.shape, sharding, grads.__getitem__)

    def run(grads):
        return [train(make(*x), grads[0], grads) for x in KINDS]

    results = jax.tree.leaves(
        jax.jit(run, out_shardings=NamedSharding(mesh, P()))(grads)
    )
    return hashlib.sha256(
        b"".join(np.asarray(x).tobytes() for x in results)
    ).hexdigest()


if __name__ == "__main__":
    address, rank = sys.argv[1:]
    jax.config.update("jax_num_cpu_devices", 1)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    print(digest(jax.devices()))
